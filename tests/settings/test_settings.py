import argparse
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tuned_kernels as tk
from tuned_kernels import settings
from tuned_kernels.settings import Settings, SettingsError, flags
from tuned_kernels.state import current

CLEAN = Settings(warmup_steps=5, strict=True, exclude=("a.*", "*.b"))


def from_file(folder, name, content):
    (folder / name).write_bytes(content)
    return settings.load({"config": folder / name}, {}, {})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", b"warmup_steps: 5\nstrict: true\nexclude: ['a.*', '*.b']\n"),
        ("a.YML", b"\xef\xbb\xbf# note\r\n---\r\nwarmup-steps: '5'\r\nstrict: yes  # on\r\nexclude: a.*, *.b\r\n"),
        ("a.json", b'\xef\xbb\xbf{"warmup_steps": 5.0, "strict": "True", "exclude": ["a.*", "*.b"]}'),
        ("a.toml", b'\xef\xbb\xbfwarmup_steps = 5\r\nstrict = true\r\nexclude = ["a.*", "*.b"]'),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_settings(name, content, tmp_path):
    assert from_file(tmp_path, name, content) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", b"warmup_step: 5", r"a.yaml: key warmup_step is not a setting; the nearest is warmup_steps"),
        ("a.yaml", b"warmup_steps: soon", r"a.yaml: key warmup_steps is 'soon'"),
        ("a.yaml", b"warmup_steps: true", r"key warmup_steps is True"),
        ("a.yaml", b"route: fast", r"key route is 'fast'.*always"),
        ("a.yaml", b"strict: no\nstrict: yes", "strict is given twice"),
        ("a.json", b'{"warmup_steps": 1, "warmup-steps": 2}', "warmup_steps is given twice"),
        ("a.yaml", b"- strict", "must map names to values"),
        ("a.yaml", b"include: [", "a.yaml cannot be read"),
        ("a.toml", b"\xff\xfe", "a.toml cannot be read"),
        pytest.param("a.yaml", b"#" * (2**20 + 1), "over 1 MiB", id="large"),
        ("a.ini", b"", "must end in"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(name, content, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        from_file(tmp_path, name, content)


@pytest.mark.parametrize(
    ("keywords", "flags", "environment", "message"),
    [
        ({"rout": "auto"}, {}, {}, "keyword rout is not a setting; the nearest is route"),
        ({}, {"tune-budget": "1"}, {}, "flag --tuned-kernels-tune-budget is not .* --tuned-kernels-tune-budget-s"),
        ({}, {}, {"TUNED_KERNELS_WARMUP": "1"}, "variable TUNED_KERNELS_WARMUP is not .* TUNED_KERNELS_WARMUP_STEPS"),
        ({"warmup_steps": 2}, {}, {"TUNED_KERNELS_WARMUP_STEPS": "0"}, "variable TUNED_KERNELS_WARMUP_STEPS is '0'"),
        ({"sync_timeout_s": float("inf")}, {}, {}, "keyword sync_timeout_s is inf"),
        ({"tune_budget_s": float("nan")}, {}, {}, "keyword tune_budget_s is nan"),
        ({"config": "/no/such.yaml"}, {}, {}, "/no/such.yaml cannot be read"),
    ],
)
def test_a_bad_setting_is_named_with_its_source(keywords, flags, environment, message):
    with pytest.raises(SettingsError, match=message):
        settings.load(keywords, flags, environment)


def test_a_keyword_beats_a_flag_a_variable_and_the_file_in_that_order(tmp_path):
    (tmp_path / "a.yaml").write_text("warmup_steps: 1\ntune_budget_s: 1\nsync_timeout_s: 1\nroute: always")
    environment = {f"TUNED_KERNELS_{name}": "2" for name in ("WARMUP_STEPS", "TUNE_BUDGET_S", "SYNC_TIMEOUT_S")}
    environment["TUNED_KERNELS_CONFIG"] = str(tmp_path / "a.yaml")
    chosen = settings.load({"warmup_steps": 4}, {"warmup-steps": "3", "tune-budget-s": "3"}, environment)
    assert chosen == Settings(warmup_steps=4, tune_budget_s=3, sync_timeout_s=2, route="always")


globs = st.lists(st.text("ab.*?", min_size=1), max_size=3).map(tuple)
paths = st.text("ab $;'\"=é", min_size=1).map(lambda name: f"/{name}.json")


@given(
    st.builds(
        Settings,
        warmup_steps=st.integers(1, 99),
        include=globs,
        exclude=globs,
        table=paths | st.just("none"),
        report=st.none() | paths,
        strict=st.booleans(),
        tune_budget_s=st.floats(0, 99),
    )
)
def test_settings_survive_the_environment(chosen):
    typed = msgspec.structs.asdict(chosen)
    typed |= {name: typed[name].replace("$", "$$") for name in ("table", "report") if typed[name]}
    assert settings.load({}, {}, settings.as_variables(typed)) == chosen


def test_flags_are_found_among_a_scripts_own():
    arguments = [
        "train.py",
        "--tuned-kernels-strict",
        "--lr",
        "1",
        "--tuned-kernels-route=always",
        "--tuned-kernels-warmup-steps",
        "7",
    ]
    assert settings.load({}, flags.settings_in(arguments), {}) == Settings(strict=True, route="always", warmup_steps=7)
    with pytest.raises(SettingsError, match="--tuned-kernels-table needs a value"):
        flags.settings_in(["--tuned-kernels-table", "--lr"])


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "configs").glob("*.*")), ids=lambda path: path.name
)
def test_each_example_file_loads(path):
    assert (settings.load({"config": path}, {}, {}) == Settings()) == (path.stem == "defaults")


def test_parsing_the_flag_turns_the_plugin_on():
    parser = argparse.ArgumentParser()
    tk.add_arguments(parser)
    assert not parser.parse_args(["--tuned-kernels-warmup-steps", "9"]).use_tuned_kernels
    assert not tk.report().enabled
    assert parser.parse_args(
        ["--tuned-kernels-warmup-steps", "9", "--use-tuned-kernels", "--tuned-kernels-strict"]
    ).use_tuned_kernels
    assert (tk.report().enabled, current().settings.warmup_steps, current().settings.strict) == (True, 9, True)


def test_the_variable_at_zero_keeps_the_plugin_off(monkeypatch):
    monkeypatch.setenv("TUNED_KERNELS", "0")
    tk.enable(warmup_steps=1)
    tk.freeze()
    assert not tk.report().enabled
    assert not tk.report().frozen


def test_a_second_enable_changes_only_what_it_names():
    tk.enable(warmup_steps=7, strict=True)
    tk.step()
    tk.enable(warmup_steps=8)
    assert (current().settings.warmup_steps, current().settings.strict, tk.report().steps) == (8, True, 1)


def test_repeated_globs_add_up():
    arguments = ["--tuned-kernels-exclude", "a", "--tuned-kernels-exclude=b,c"]
    parsed = flags.parsed(tk.add_arguments(argparse.ArgumentParser()).parse_args(arguments), settings.FLAG_PREFIX)
    assert (
        settings.load({}, parsed, {})
        == settings.load({}, flags.settings_in(arguments), {})
        == Settings(exclude=("a", "b", "c"))
    )


def test_a_glob_that_matches_no_patch_is_pointed_out(caplog):
    tk.enable(exclude="embedding")
    tk.freeze()
    assert "'embedding' matches no patch" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        ("--use-tuned-kernels data.txt", True),
        ("-x -- --use_tuned_kernels --lr -1", True),
        ("--use-tuned-kernels False", False),
        ("--use-tuned-kernels --use-tuned-kernels=0", False),
        ("--use --use-tuned-kernels-later", False),
    ],
)
def test_the_switch_is_found_among_a_scripts_own_arguments(arguments, wanted):
    assert flags.switch_in(arguments.split()) is wanted


def test_a_misspelt_flag_or_switch_among_a_scripts_own_is_an_error():
    with pytest.raises(SettingsError, match="the nearest is --tuned-kernels-route"):
        settings.load({}, flags.settings_in(["--tuned_kernels-rout", "auto"]), {})
    with pytest.raises(SettingsError, match="--use-tuned-kernels is 'flase'"):
        flags.switch_in(["--use-tuned-kernels=flase"])
