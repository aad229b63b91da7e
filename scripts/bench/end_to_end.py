"""Run `train.py` stock, then under `tuned-kernels launch` from a cold Triton cache, then with the saved table."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import Results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    results = Results(parser.parse_args().output)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train = [sys.executable, Path(__file__).with_name("train.py"), folder / "run.json"]
        launch = ["tuned-kernels", "launch", "--table", folder / "table.json", "--report", folder, "--"]
        for label, command in (("stock", train), ("cold", launch + train), ("saved table", launch + train)):
            subprocess.run(command, check=True, env={**os.environ, "TRITON_CACHE_DIR": str(folder / "triton")})
            run = json.loads((folder / "run.json").read_text())
            steps = run.pop("steps")
            if label != "stock":
                report = json.loads((folder / "rank-0.json").read_text())
                run |= {field: report[field] for field in ("freeze_s", "tunings", "tunings_after_freeze", "fallbacks")}
                run["calls"] = {op: report["calls"][op] for op in ("rms_norm", "embedding")}
                run["compiles_at_freeze"] = steps[report["frozen_at_step"] - 1]["compiles"]
            results.add(
                run=label, **run, **{field: [step[field] for step in steps] for field in ("tokens", "loss", "s")}
            )


if __name__ == "__main__":
    main()
