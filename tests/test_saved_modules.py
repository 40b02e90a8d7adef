"""Relax modules that `tvm.ir.save_json` wrote."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tvm

import tvm_npu
from relay_patterns.ir.operator import OPERATORS
from tests.models import assert_outputs_equal
from tests.samples import make_cpu_fallback_model, make_stateful_model, save_model
from tvm_npu.cli.main import main
from tvm_npu.operator_names import OPERATOR_NAMES
from tvm_npu.reference import run_reference

_RUN_ON_CPU = """
import sys, pathlib, numpy
module = tvm.ir.load_json(pathlib.Path("model.json").read_text())
vm = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
numpy.savez("out.npz", *(x.numpy() for x in vm["main"](tvm.runtime.tensor(numpy.ones((2, 24), "int8")))))
"""


def save_module(directory, data, transform=lambda module: module):
    module = transform(tvm_npu.load(save_model(directory, data)))
    return save_model(directory, tvm.ir.save_json(module).encode(), "model.json")


def test_the_plugin_lists_every_operator():
    defined = {name for name, cls in OPERATORS.items() if not cls.__module__.startswith("tests.")}
    assert defined == set(OPERATOR_NAMES), "update tvm_npu/operator_names.py"


@pytest.mark.parametrize("imports", ["import tvm, tvm_npu", "import tvm_npu, tvm"])
def test_a_saved_module_runs_in_a_new_process(tmp_path, imports):
    save_module(tmp_path, make_cpu_fallback_model())
    subprocess.run([sys.executable, "-c", imports + _RUN_ON_CPU], cwd=tmp_path, check=True)
    [expected] = run_reference(make_cpu_fallback_model(), [[np.ones((2, 24), np.int8)]])
    assert_outputs_equal(list(np.load(tmp_path / "out.npz").values()), expected.outputs)


def test_a_saved_module_compiles_like_its_source(tmp_path):
    exports = []
    for path in (save_module(tmp_path, make_stateful_model()), tmp_path / "model.tflite"):
        assert main(["compile", str(path), "--output-dir", str(tmp_path), "--output-format", "raw"]) == 0
        exports.append((tmp_path / "default.npz").read_bytes())
    assert exports[0] == exports[1]


def test_a_saved_module_with_tir_is_not_executed(tmp_path):
    with pytest.raises(tvm_npu.Refusal, match="TIR or external functions"):
        tvm_npu.load(save_module(tmp_path, make_stateful_model(), tvm.relax.transform.LegalizeOps()))


@pytest.mark.parametrize("fault", ["truncated", "cycle", "null"])
def test_a_damaged_module_is_refused(tmp_path, fault):
    path = save_module(tmp_path, make_stateful_model())
    document = json.loads(path.read_text())
    function = next(node for node in document["nodes"] if node["type"] == "relax.expr.Function")
    function["data"]["body"] = document["root_index"] if fault == "cycle" else 0
    path.write_text(path.read_text()[:500] if fault == "truncated" else json.dumps(document))
    with pytest.raises(tvm_npu.Refusal, match="Relax module is damaged"):
        tvm_npu.load(path)
