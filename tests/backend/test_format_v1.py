"""Modules that format version 1 saved. `offloaded.json` holds the calls and constants of its exported libraries."""

from pathlib import Path

import numpy as np
import tvm
from tvm import relax

import tvm_npu
from tests.samples import make_stateful_model
from tvm_npu.reference import run_reference

DATA_DIRECTORY = Path(__file__).with_name("format_v1")
RUNS = [[np.full((1, 4), value, np.int8)] for value in (50, -20, 90)]


def load_module(name):
    return tvm.ir.load_json((DATA_DIRECTORY / name).read_text())


def compute_expected_outputs():
    return [result.outputs[0].tolist() for result in run_reference(make_stateful_model(), RUNS)]


def test_saved_module_builds():
    built = tvm_npu.build(load_module("imported.json"))
    assert [built.run(*inputs)[0].tolist() for inputs in RUNS] == compute_expected_outputs()


def test_offloaded_module_runs():
    vm = relax.VirtualMachine(tvm.compile(load_module("offloaded.json"), "llvm"), tvm.cpu())
    state, actual = vm["initial_state"](), []
    for [x] in RUNS:
        y, *state = vm["main"](tvm.runtime.tensor(x), *state)
        actual.append(y.numpy().tolist())
    assert actual == compute_expected_outputs()
