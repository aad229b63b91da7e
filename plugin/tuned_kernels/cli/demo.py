"""`tuned-kernels demo` starts two ranks, which train a small model with and without the plugin."""

import importlib.util
import os
import tempfile

from tuned_kernels import settings
from tuned_kernels.cli.errors import CommandError

_RANKS = 2


def run() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise CommandError("the demo needs Transformers: pip install transformers")
    # The ranks turn the plugin on themselves, after their stock run.
    for name in [name for name in os.environ if name.startswith(settings.SWITCH_VARIABLE)]:
        del os.environ[name]
    import torch.multiprocessing

    from tuned_kernels.cli import demo_rank

    gpus = 0 if os.environ.get("TRITON_INTERPRET") == "1" else torch.cuda.device_count()
    if gpus:
        sharing = "one rank a GPU" if gpus >= _RANKS else "two gloo ranks that share it"
        print(f"Training a small Qwen3 on {torch.cuda.get_device_name()}, {sharing}.", flush=True)
    else:
        os.environ["TRITON_INTERPRET"] = "1"
        print("No GPU: the kernels run in Triton's interpreter, to show results and not speed.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(demo_rank.main, (_RANKS, gpus, folder), _RANKS)
