"""Collect the fuzzer's seed models from the operator tests, so that new operators are covered automatically."""

import importlib
import inspect
import itertools
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from tests import samples
from tests.frontends.relay.modules import RelayModuleBuilder, build_archive, serialize_parameters
from tests.fuzz.cases import generate_case, generate_model

_TFLITE_TESTS = (
    "arithmetic",
    "convolution",
    "cpu_operators",
    "layout",
    "lstm",
    "pooling",
    "resize",
    "signal",
    "softmax",
)
MODULES = {"tflite": [f"relay_patterns.ops.test_{name}" for name in _TFLITE_TESTS]} | {
    format: [f"frontends.{format}.test_operators"] for format in ("onnx", "tosa", "relay", "pytorch")
}
MODULES["tflite"].append("frontends.test_tflite_compression")
for _format in ("tosa", "relay"):
    MODULES[_format] += [f"frontends.{_format}.test_{name}" for name in ("control_flow", "sequence_layers")]
_MAX_SEED_BYTES = 1 << 15
_MAX_CASES_PER_TEST = 120


class _ModelCaptured(BaseException):
    """Aborts a test at the first model that it parses, and carries the model's bytes."""


def _capture_model(data, *_):
    raise _ModelCaptured(bytes(data))


def _iter_test_arguments(test, directory):
    """Yield the arguments of each parametrized case of `test`, if it needs no fixture but `tmp_path`."""
    tables = []
    for mark in getattr(test, "pytestmark", ()):
        if mark.name == "parametrize":
            names, rows = mark.args
            tables.append([{names: r} if isinstance(names, str) else dict(zip(names, r, strict=True)) for r in rows])
    required = inspect.signature(test).parameters
    for rows in itertools.islice(itertools.product(*tables), _MAX_CASES_PER_TEST):
        available = {"tmp_path": directory} | {name: value for row in rows for name, value in row.items()}
        if set(required) <= set(available):
            yield {name: available[name] for name in required}


def _capture_test_models(test, format):
    files = []
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch(f"tvm_npu.frontends.{format}.file.parse_model", _capture_model),
    ):
        for arguments in _iter_test_arguments(test, Path(directory)):
            try:
                test(**arguments)
            except _ModelCaptured as captured:
                files.append(captured.args[0])
    return files


def _build_relay_archive():
    builder = RelayModuleBuilder()
    result = builder.add_call("maximum", builder.add_input((2, 3)), builder.add_input((2, 3), name="w"))
    weights = serialize_parameters(w=np.ones((2, 3), "int8"))
    return build_archive({"model.json": builder.serialize_model(result), "model.params": weights})


def collect_seed_models(format):
    modules = (importlib.import_module(f"tests.{name}") for name in MODULES[format])
    tests = (test for module in modules for name, test in vars(module).items() if name.startswith("test_"))
    files = [data for test in tests for data in _capture_test_models(test, format)]
    if format == "tflite":
        cases = (case._replace(shape=(1, 6, 5, 4), steps=case.steps[:2]) for case in map(generate_case, range(200)))
        files += [samples.make_stateful_model(), samples.make_cpu_fallback_model(), *map(generate_model, cases)]
    if format == "relay":
        files.append(_build_relay_archive())
    return [data for data in dict.fromkeys(files) if len(data) <= _MAX_SEED_BYTES or format != "tflite"]
