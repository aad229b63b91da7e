"""Whatever a setting holds, and wherever it comes from, a bad one gets one short message and status 2."""

import contextlib
import functools
import importlib.util
import os
import textwrap
from unittest import mock

import pytest
from accelerate.commands.config import config_args
from hypothesis import given
from hypothesis import strategies as st

import tuned_kernels as tk
from processes import run, run_python
from tuned_kernels import settings
from tuned_kernels.cli import launch, main
from tuned_kernels.settings import SettingsError
from tuned_kernels_patches.arguments import accelerate

pytestmark = pytest.mark.timeout(60)  # some of these inputs would take hours

ACCELERATE = "compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nnum_processes: 1\n"


def aliases(first, template):
    levels = [f"&a{level + 1} " + template % ", ".join([f"*a{level}"] * 9) for level in range(12)]
    return f"exclude: [&a0 {first}, {', '.join(levels)}]"


BAD_YAML = {
    "nested aliases": (aliases("[x]", "[%s]"), "too many values"),
    "nested merges": (aliases("{x: 1}", "{<<: [%s]}"), "too many values"),
    "an alias of a long text": (f"exclude: [&a {'x' * 10**4}{', *a' * 10**4}]", "too many values"),
    "an alias inside its anchor": ("exclude: &a [*a]", "too many values"),
    "deep nesting": ("exclude: " + "[" * 10**5, "cannot be read"),
    "a long value": ("route: " + "x" * 10**5, "route is 'xxx"),
    "a long key": (f"? {'x' * 10**5}\n: 1", "is not a setting"),
    "a long key twice": (f"? {'x' * 10**4}\n: 1\n" * 2, "is given twice"),
    "a long tag": (f"route: !{'x' * 10**4} auto", "cannot be read"),
    "a long number": ("warmup_steps: 1" + ":1" * 10**5, "is too long"),
    "long globs": ("exclude: " + "x," * 10**4, "at most 8192 bytes"),
    "a bad boolean": ("strict: !!bool maybe", "'maybe'"),
    "a bad date": ("table: !!timestamp soon", "tagged value"),
    "an empty number": ("warmup_steps: !!int ''", "tagged value"),
    "a NUL": (r'report: "a\0b"', "control character"),
    "a Windows path": (r'table: "C:\tables"', "control character"),
    "half a character": (r'report: "\ud800"', "report is"),
    "a long name": ("report: " + "x" * 256, "too long for a file system"),
    "a long path": ("report: " + "x/" * 3000, "too long for a file system"),
    "an unset variable": ("table: $NO_SUCH_VARIABLE/t.json", "the variable NO_SUCH_VARIABLE is not set"),
    "shell syntax": ("table: $(pwd)/t.json", "write $$ for a dollar sign"),
    "an unknown user": ("table: ~no-such-user/t.json", "home directory"),
}
BAD_FILES = {name: ("a.yaml", *case) for name, case in BAD_YAML.items()} | {
    "many values": ("a.yaml", "exclude: [" + "1," * 500_000 + "]", "too many values"),
    "a dotted key": ("a.toml", "route" + ".a" * 2000 + " = 1", "dotted key"),
    "a quoted dotted key": ("a.toml", "[route" + ' . "\\""' * 10**5 + "]", "dotted key"),
    "a hexadecimal number": ("a.toml", "route = 0x" + "f" * 10**5, "too long to show"),
    "deep TOML": ("a.toml", "route = " + "[" * 10**5, "cannot be read"),
    "deep JSON": ("a.json", '{"route": ' + "[" * 10**5, "cannot be read"),
    "a long list": ("a.json", '{"route": [' + "1," * 10**5 + "1]}", "route is [1, 1"),
}


@pytest.fixture(autouse=True)
def no_command_starts(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "execvpe", lambda *_: pytest.fail("the command started"))
    monkeypatch.setattr(launch, "signal", mock.Mock())
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def refusal(capsys):
    def message_of(function, *arguments):
        with pytest.raises(SystemExit) as ended:
            function(*arguments)
        (line,) = capsys.readouterr().err.splitlines()
        assert (ended.value.code, len(line) < 1000, line.isprintable()) == (2, True, True)
        return line

    return message_of


@pytest.mark.parametrize("case", BAD_FILES)
def test_launch_refuses_a_bad_file(case, tmp_path, refusal):
    name, text, message = BAD_FILES[case]
    (tmp_path / name).write_text(text)
    assert message in refusal(main, ["launch", "--config", name, "--", "true"])


def test_launch_does_not_wait_for_a_pipe(refusal):
    os.mkfifo("a.yaml")
    assert "not a regular file" in refusal(main, ["launch", "--config", "a.yaml", "--", "true"])


@pytest.mark.parametrize("case", BAD_YAML)
def test_accelerate_refuses_a_bad_block(case, tmp_path, refusal):
    text, message = BAD_YAML[case]
    (tmp_path / "a.yaml").write_text(f"{ACCELERATE}tuned_kernels:\n{textwrap.indent(text, '  ')}")
    assert message in refusal(accelerate.checking_every_file(config_args.load_config_from_file), "a.yaml")


@pytest.mark.timeout(300)
@pytest.mark.skipif(not importlib.util.find_spec("megatron.training"), reason="this megatron-core has no YAML")
def test_megatron_refuses_a_bad_block(tmp_path):
    source = """
        import sys, pytest, torch
        from megatron.training.yaml_arguments import load_yaml
        for path in sys.argv[2:]:
            with pytest.raises(SystemExit) as ended:
                load_yaml(path)
            print("refused:", ended.value.code, ended.value)
    """
    for name, (text, _) in BAD_YAML.items():
        (tmp_path / name).write_text(f"tuned_kernels:\n{textwrap.indent(text, '  ')}")
    lines = run_python(source, "--yaml-cfg", *BAD_YAML).stdout.splitlines()
    refusals = [line for line in lines if line.startswith("refused: 2 ")]
    for line, (_, message) in zip(refusals, BAD_YAML.values(), strict=True):
        assert message in line


@pytest.mark.parametrize("key", ["tuned_kernels", "use_tuned_kernels"])
def test_a_long_value_in_place_of_the_block_or_the_switch_is_not_repeated(key, tmp_path, refusal):
    (tmp_path / "a.yaml").write_text(f"{ACCELERATE}{key}: {'x' * 10**4}")
    assert f"key {key} is 'xxx" in refusal(accelerate.checking_every_file(config_args.load_config_from_file), "a.yaml")


@pytest.mark.parametrize(
    ("name", "value"),
    [("route", "x" * 10**5), ("x" * 10**5, "1"), ("table", "$NO_SUCH_VARIABLE/t"), ("report", "a\x1b[2J")],
    ids=["long value", "long name", "unset variable", "escape"],
)
def test_launch_refuses_a_bad_flag_or_variable(name, value, refusal):
    assert "flag --" in refusal(main, ["launch", f"--{name}", value, "--", "true"])
    os.environ[f"TUNED_KERNELS_{name.upper()}"] = value
    assert "variable TUNED_KERNELS_" in refusal(main, ["launch", "--", "true"])


def test_a_script_ends_at_its_import_of_torch_with_one_line_and_status_2():
    done = run_python("import torch", "--use-tuned-kernels", "--tuned-kernels-route", "x" * 10**5, status=2)
    assert (done.stderr.count("\n"), len(done.stderr) < 1000) == (1, True)


@pytest.mark.parametrize(
    "keywords",
    [
        {"exclude": functools.reduce(lambda inner, _: [inner] * 9, range(12), ["x"])},
        {"route": functools.reduce(lambda inner, _: [inner], range(10**4), [])},
        {"warmup_steps": 10**5000},
        {"report": "a\0b"},
        {"config": "a\0b.yaml"},
    ],
    ids=["shared lists", "deep lists", "long number", "NUL", "NUL in the file's name"],
)
def test_a_bad_keyword_raises_a_short_error_and_leaves_the_plugin_off(keywords):
    with pytest.raises(SettingsError, match=r"^keyword .{,1000}$"):
        tk.enable(**keywords)
    assert not tk.report().enabled


values = st.recursive(
    st.none() | st.integers() | st.floats() | st.binary() | st.text(st.characters() | st.sampled_from("$~/\0\ud800")),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)


@given(st.sampled_from(list(settings.DESCRIPTIONS)), values)
def test_any_value_is_refused_or_gives_paths_that_the_system_takes(name, value):
    try:
        chosen = settings.load({name: value}, {}, {})
    except SettingsError as error:
        assert str(error).isprintable()
    else:
        for path in filter(None, (chosen.table, chosen.report)):
            with contextlib.suppress(FileNotFoundError):
                os.stat(path)


def test_aliases_and_merges_of_an_ordinary_size_work(tmp_path):
    (tmp_path / "a.yaml").write_text("<<: {warmup_steps: 5}\ninclude: &globs [a, b]\nexclude: *globs")
    expected = settings.Settings(warmup_steps=5, include=("a", "b"), exclude=("a", "b"))
    assert settings.load({"config": "a.yaml"}, {}, {}) == expected


def test_a_variable_in_a_path_is_expanded_and_an_empty_one_is_refused(tmp_path):
    (tmp_path / "a.yaml").write_text("table: $SCRATCH/t.json\nreport: ${SCRATCH}_reports/$$5")
    os.environ["SCRATCH"] = "/scratch"
    chosen = settings.load({"config": "a.yaml"}, {}, {})
    assert (chosen.table, chosen.report) == ("/scratch/t.json", "/scratch_reports/$5")
    os.environ["SCRATCH"] = ""
    with pytest.raises(SettingsError, match="the variable SCRATCH is not set"):
        settings.load({"config": "a.yaml"}, {}, {})


def test_a_path_is_expanded_once_on_its_way_to_a_worker(tmp_path):
    os.environ["SCRATCH"] = "/price$HOME"
    source = "import os; from tuned_kernels import settings; print(settings.load({}, {}, os.environ).table)"
    done = run("tuned-kernels", "launch", "--table", "$SCRATCH/t", "--", "python", "-c", source)
    os.environ |= settings.hand_down({"tuned_kernels": {"table": "$SCRATCH/t"}}, tmp_path, {})
    assert done.stdout.strip() == settings.load({}, {}, os.environ).table == "/price$HOME/t"
