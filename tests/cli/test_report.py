import json

import pytest

import tuned_kernels as tk
from helpers import randn
from processes import run_python
from tuned_kernels.cli import main


@pytest.fixture
def folder(tmp_path, few_candidates):
    """A real report, copied for four ranks."""
    tk.enable(table="none")
    tk.ops.rms_norm(randn(2, 8, grad=False))
    tk.freeze()
    for rank in range(4):
        report = tk.report().to_dict() | {"rank": rank, "world_size": 4, "tunings": int(rank == 0)}
        (tmp_path / f"rank-{rank}.json").write_text(json.dumps(report))
    return tmp_path


def change(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_ranks_that_agree_share_a_row_and_torch_is_not_imported(folder):
    path = folder / "rank-1.json"
    change(path, recompiles=[{"kernel": "theirs.l2", "argument": "T", "count": 7}], warnings=["[red]\x1b[2J"])
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes() + b"\r\n")
    source = "import sys; from tuned_kernels.cli import main; main(); assert 'torch' not in sys.modules"
    lines = [line.split() for line in run_python(source, "report", folder).stdout.splitlines()]
    assert ["0-3", "4", tk.report().backend, "0", tk.report().table_digest, "0-1", "0", "0", "0"] in lines
    assert ["1", "theirs.l2", "T", "7"] in lines
    assert ["1", r"[red]\x1b[2J"] in lines


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda path: change(path, table_digest="other"), "table_digest differs on rank 2"),
        (lambda path: change(path, frozen_at_step=9), "frozen_at_step differs on rank 2"),
        (lambda path: change(path, tunings_after_freeze=1), "kernels tuned after the freeze on rank 2"),
        (lambda path: path.unlink(), "there is no file of rank 2"),
        (lambda path: path.write_text("{"), "there is an unreadable file of rank 2"),
        (lambda path: change(path, rank=1), "there is an unreadable file of rank 2"),
    ],
)
def test_a_fault_is_named_with_its_rank_and_fails_the_command(spoil, fault, folder, capsys):
    spoil(folder / "rank-2.json")
    with pytest.raises(SystemExit) as ended:
        main(["report", str(folder)])
    assert (ended.value.code, capsys.readouterr().out.partition("FAILED: ")[2]) == (1, f"{fault}\n")


def test_a_run_shows_how_far_it_had_come(folder, capsys):
    change(folder / "rank-0.json", steps=812)
    main(["report", str(folder)])
    assert "as rank 0 saw it after step 812\n" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "message"), [("", "holds no rank-N.json"), ("missing", "cannot be read")])
def test_a_folder_with_no_reports_is_an_error(name, message, tmp_path, capsys):
    with pytest.raises(SystemExit) as ended:
        main(["report", str(tmp_path / name)])
    assert ended.value.code == 2
    assert message in capsys.readouterr().err
