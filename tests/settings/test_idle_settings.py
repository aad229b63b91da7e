"""Settings that are given without the switch."""

import argparse
import os
from dataclasses import make_dataclass
from unittest import mock

import pytest
import torch
from transformers import HfArgumentParser

import tuned_kernels as tk
from processes import run_python
from tuned_kernels import startup
from tuned_kernels.state import current

FLAG = ["--tuned-kernels-warmup-steps", "9"]


@pytest.fixture
def notices(caplog):
    def after_two_steps():
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        optimizer.step(), optimizer.step()
        return [each for each in caplog.messages if "had no effect" in each]

    startup.teach_frameworks()
    with mock.patch.dict(os.environ):
        yield after_two_steps


def transformers_parser():
    return HfArgumentParser(make_dataclass("Arguments", []))


def test_a_flag_is_pointed_out_once_at_the_first_step(notices):
    tk.add_arguments(argparse.ArgumentParser()).parse_args(FLAG)
    (notice,) = notices()
    assert "the plugin is off, so --tuned-kernels-warmup-steps had no effect; add --use-tuned-kernels" in notice


def test_a_key_in_a_file_of_arguments_is_pointed_out_too(notices):
    transformers_parser().parse_dict({"tuned_kernels_warmup_steps": 9})
    (notice,) = notices()
    assert "tuned_kernels_warmup_steps had no effect" in notice


@pytest.mark.parametrize(
    "switch", [tk.enable, lambda: transformers_parser().parse_dict({"use_tuned_kernels": True})], ids=["call", "file"]
)
def test_a_flag_counts_once_the_switch_comes_and_nothing_is_said(switch, notices):
    transformers_parser().parse_args(FLAG)
    switch()
    assert (current().settings.warmup_steps, notices()) == (9, [])


@pytest.mark.parametrize(
    ("more", "variables"), [(["--use-tuned-kernels", "false"], {}), ([], {"TUNED_KERNELS": "0"}), ([], {"RANK": "1"})]
)
def test_nothing_is_said_if_the_plugin_is_off_on_purpose_or_by_any_rank_but_the_first(more, variables, notices):
    os.environ |= variables
    transformers_parser().parse_args([*FLAG, *more])
    assert notices() == []


def test_a_script_that_takes_no_step_says_it_at_its_exit():
    (line,) = run_python("import torch", *FLAG).stderr.splitlines()
    assert line.startswith("tuned-kernels: the plugin is off, so --tuned-kernels-warmup-steps had no effect")
