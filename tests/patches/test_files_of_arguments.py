"""Our keys in the files and dicts that `HfArgumentParser` and `TrlParser` read, and our flags in `TrlParser`."""

import importlib
import json
import os
import sys
from dataclasses import dataclass
from unittest import mock

import pytest
import yaml

import tuned_kernels as tk
from processes import run_python
from tuned_kernels import startup
from tuned_kernels.cli.compare.messages import Plan
from tuned_kernels.state import current

WAYS = [f"{library}:{form}" for library in ("transformers", "trl") for form in ("dict", "json", "yaml")]
WAYS += ["trl:config"]


@dataclass
class Arguments:
    seed: int = 0
    use_cpu: bool = False


@pytest.fixture(autouse=True)
def as_after_the_import_of_torch(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.chdir(tmp_path)
    startup.teach_frameworks()
    with mock.patch.dict(os.environ):
        yield


def parser_of(library, arguments=Arguments):
    pytest.importorskip(library)
    return getattr(importlib.import_module(library), "TrlParser" if library == "trl" else "HfArgumentParser")(arguments)


def parse(way, keys, arguments=Arguments, command=()):
    library, form = way.split(":")
    parser, file = parser_of(library, arguments), {"seed": 7, **keys}
    if form == "dict":
        parsed = parser.parse_dict(file)
        assert file == {"seed": 7, **keys}
        return parsed
    with open(f"arguments.{form}", "w") as stream:
        (json.dump if form == "json" else yaml.safe_dump)(file, stream)
    if form == "config":
        return parser.parse_args_and_config(["--config", stream.name, *command])
    return getattr(parser, f"parse_{form}_file")(stream.name)


def warmup_steps():
    """The setting, or None while the plugin is off."""
    return current().settings.warmup_steps if tk.report().enabled else None


@pytest.mark.parametrize("way", WAYS)
def test_the_switch_and_a_setting_work_in_each_kind_of_file_and_the_script_gets_only_its_own(way):
    assert parse(way, {"use_tuned_kernels": True, "tuned_kernels_warmup_steps": 5}) == (Arguments(seed=7),)
    assert (warmup_steps(), "TUNED_KERNELS" in os.environ) == (5, False)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"use-tuned-kernels": "Yes"}, 3),
        ({"tuned_kernels": {"warmup-steps": "5"}}, 5),
        ({"tuned_kernels": None, "tuned-kernels-warmup-steps": 5}, 5),
        ({"use_tuned_kernels": False, "tuned_kernels": {"warmup_steps": 5}}, None),
        ({"tuned_kernels_warmup_steps": 5}, None),
    ],
)
def test_the_switch_or_a_block_turns_it_on_and_a_lone_setting_does_not(keys, expected):
    assert (parse("transformers:yaml", keys), warmup_steps()) == ((Arguments(seed=7),), expected)


@pytest.mark.parametrize("way", ["transformers:json", "trl:config"])
@pytest.mark.parametrize(
    ("variables", "expected"), [({"TUNED_KERNELS": "0"}, None), ({"TUNED_KERNELS_WARMUP_STEPS": "9"}, 9)]
)
def test_a_variable_beats_the_file(way, variables, expected):
    os.environ |= variables
    assert parse(way, {"tuned_kernels": {"warmup_steps": 5}}) == (Arguments(seed=7),)
    assert warmup_steps() == expected


@pytest.mark.parametrize(
    ("keys", "command", "expected"),
    [
        ({"use_tuned_kernels": True}, "--use_tuned_kernels false", None),
        ({"use_tuned_kernels": False, "tuned_kernels_warmup_steps": 5}, "--use-tuned-kernels", 5),
        ({"tuned_kernels": {"warmup_steps": 5}}, "--tuned-kernels-warmup-steps 9", 9),
        ({"env": {"TUNED_KERNELS": 1}}, "", 3),
        ({}, "--use-tuned-kernels --tuned_kernels_warmup_steps 9", 9),
    ],
)
def test_trls_command_line_beats_its_config(keys, command, expected):
    assert (parse("trl:config", keys, command=command.split()), warmup_steps()) == ((Arguments(seed=7),), expected)


def test_trls_block_of_variables_does_not_turn_on_the_stock_run_of_compare():
    os.environ |= Plan(False, 1, 1, "").switch
    assert (parse("trl:config", {"env": {"TUNED_KERNELS": 1}}), warmup_steps()) == ((Arguments(seed=7),), None)
    assert os.environ["TUNED_KERNELS"] == "1"


@pytest.mark.parametrize("way", ["transformers:yaml", "trl:config"])
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"use_tuned_kernels": "maybe"}, "key use_tuned_kernels is 'maybe'; it takes true or false"),
        ({"tuned_kernels_rout": "auto"}, "key tuned_kernels_rout is not a setting; the nearest is tuned_kernels_route"),
        ({"tuned_kernels": True}, "the switch alone is use_tuned_kernels: true"),
        ({"tuned_kernels": {"strict": True}, "tuned_kernels_strict": False}, "tuned_kernels_strict is given twice"),
    ],
)
def test_a_bad_key_ends_the_script_with_a_message_that_names_it(way, keys, message):
    with pytest.raises(SystemExit, match=message):
        parse(way, keys)
    assert warmup_steps() is None


@pytest.mark.parametrize("way", ["transformers:dict", "trl:config"])
def test_a_script_that_declares_the_switch_itself_still_gets_it(way):
    @dataclass
    class WithSwitch(Arguments):
        use_tuned_kernels: bool = False

    (parsed,) = parse(way, {"use_tuned_kernels": True}, WithSwitch)
    assert (parsed.use_tuned_kernels, warmup_steps()) == (True, 3)


def test_the_flag_works_in_the_parsers_args_file(tmp_path):
    (tmp_path / "train.args").write_text("--seed 7 --use_tuned_kernels --tuned_kernels_warmup_steps 5")
    assert (parser_of("transformers").parse_args_into_dataclasses([]), warmup_steps()) == ((Arguments(seed=7),), 5)


def test_another_unknown_key_is_still_refused():
    with pytest.raises(ValueError, match=r"not used by the HfArgumentParser: \['sede'\]"):
        parse("transformers:dict", {"use_tuned_kernels": True, "sede": 1})


def test_our_flags_make_no_abbreviation_ambiguous_in_a_run_that_has_none_of_them():
    assert parser_of("transformers").parse_args_into_dataclasses(["--use_"]) == (Arguments(use_cpu=True),)


def test_a_script_whose_only_argument_is_its_file_is_turned_on_by_it(tmp_path):
    (tmp_path / "a.json").write_text('{"seed": 7, "use_tuned_kernels": true}')
    source = """
        import dataclasses, sys, torch, transformers
        Arguments = dataclasses.make_dataclass("Arguments", [("seed", int)])
        (arguments,) = transformers.HfArgumentParser(Arguments).parse_json_file(sys.argv[1])
        import tuned_kernels
        print(arguments.seed, tuned_kernels.report().enabled)
    """
    assert run_python(source, "a.json").stdout == "7 True\n"
