import re

import pytest

from helpers import ON_GPU
from processes import run


@pytest.mark.integration
def test_the_demo_trains_two_ranks_to_one_table_and_the_stock_loss(tmp_path):
    output = run("tuned-kernels", "demo", cwd=tmp_path, TRITON_INTERPRET=None, HF_HUB_OFFLINE=1).stdout
    assert ("Median step" if ON_GPU else "Triton's interpreter") in output
    first, second = re.findall(r"frozen at step 3 .* table (\w+)", output)
    assert first == second
    assert len(re.findall(r"rms_norm +[1-9]\d* +0\n +embedding +10 +0", output)) == 2
    rows = [list(map(float, line.split())) for line in output.splitlines() if re.fullmatch(r"( +[\d.]+){7} *", line)]
    assert len({row[column] for row in rows for column in (1, 4)}) == 20
    assert rows[-1][3] < 0.8 * rows[0][3]
    for row in rows:
        assert (row[3], row[6]) == pytest.approx((row[2], row[5]), rel=0.02 if ON_GPU else 1e-3)
