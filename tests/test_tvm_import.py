"""The commands import less of TVM, but the rest is as in any other process."""

import json
import subprocess
import sys

INSTALL_FINDER = "import sys; from tvm_npu.cli.tvm_import import TvmFinder; sys.meta_path.insert(0, TvmFinder())"
DESCRIBE_TVM = """
import json, os, sys, tvm, tvm_ffi
modules = {name: module for name, module in sys.modules.items() if name.startswith("tvm.")}
functions = {
    name: sorted(key for key, value in vars(module).items() if isinstance(value, tvm_ffi.Function))
    for name, module in modules.items()
    if name.endswith("._ffi_api")
}
print(json.dumps({
    "module_count": len(modules),
    "functions": functions,
    "environment": dict(os.environ),
    "target": str(tvm.target.Target("arm/ethos-u55-128")),
    "deferred": tvm.s_tir.dlight.ApplyDefaultSchedule.__name__,
}))
"""


def describe_tvm(prelude):
    return json.loads(subprocess.check_output([sys.executable, "-c", prelude + DESCRIBE_TVM]))


def test_reduced_import_matches_full_import():
    actual, expected = describe_tvm(INSTALL_FINDER), describe_tvm("")
    assert actual.pop("module_count") < 0.6 * expected.pop("module_count")
    actual_functions, expected_functions = actual.pop("functions"), expected.pop("functions")
    assert actual_functions["tvm.relax.transform._ffi_api"]
    assert actual_functions == {name: expected_functions[name] for name in actual_functions}
    assert actual == expected


def test_user_autoload_setting_is_preserved(monkeypatch):
    monkeypatch.setenv("TVM_DEVICE_BACKEND_AUTOLOAD", "1")
    assert describe_tvm(INSTALL_FINDER)["environment"]["TVM_DEVICE_BACKEND_AUTOLOAD"] == "1"
