"""The backend as TVM sees it: patterns, passes, external code generation and exports, through stock TVM calls."""

import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx
from tvm.relax.backend import pattern_registry

import tvm_npu
from tests.models import assert_outputs_equal
from tests.samples import SHAPES, make_cpu_fallback_model, make_stateful_model, save_model
from tvm_npu.runtime.executor import generate_random_inputs

TARGET = "arm/ethos-u55-128"
PASS_NAMES = [
    "Canonicalize",
    "PartitionGraph",
    "LowerToTIR",
    "MergeConstants",
    "AssignAddresses",
    "EncodeCommandStream",
]
needs_linker = pytest.mark.skipif(not tvm.support.cc.get_cc(), reason="export_library needs a C compiler to link with")


@pytest.fixture
def fallback_path(tmp_path):
    return save_model(tmp_path, make_cpu_fallback_model())


def run_vm(executable, inputs):
    result = relax.VirtualMachine(executable, tvm.cpu())["main"](*map(tvm.runtime.tensor, inputs))
    return [x.numpy() for x in ([result] if isinstance(result, tvm.runtime.Tensor) else result)]


def generate_inputs(built):
    return generate_random_inputs(built.graph.inputs, 1, seed=0)[0]


def read_files(paths):
    return {path.name: path.read_bytes() for path in paths}


@tvm.instrument.pass_instrument
class PassRecorder:
    def __init__(self, records):
        self.records = records

    def run_after_pass(self, mod, info):
        if info.name.startswith("ethos-u.") or info.name == "FuseOpsByPattern":
            self.records.append((info.name.removeprefix("ethos-u."), mod.clone()))


def record_passes(compile_module):
    records = []
    with tvm.transform.PassContext(instruments=[PassRecorder(records)]):
        compile_module()
    return records


def test_registered_patterns_decide_partition():
    mod = tvm_npu.load(SHAPES)
    assert "ethos-u.qnn.conv2d" in [pattern.name for pattern in pattern_registry.get_patterns_with_prefix("ethos-u")]
    removed = pattern_registry.get_pattern("ethos-u.qnn.softmax")
    tvm.get_global_func("relax.backend.RemovePatterns")([removed.name])
    try:
        [fallback] = tvm_npu.build(mod).report["cpu_ops"]
    finally:
        pattern_registry.register_patterns([(removed.name, removed.pattern, {}, removed.check)])
    assert fallback["op"] == "qnn.softmax" and "no registered pattern" in fallback["reasons"][0]
    assert not tvm_npu.partition(mod).reasons


def test_every_entry_runs_same_passes():
    mod = tvm_npu.load(SHAPES)
    expected = [PASS_NAMES[0], "FuseOpsByPattern", *PASS_NAMES[1:]]
    assert [name for name, _ in record_passes(lambda: tvm_npu.build(SHAPES, TARGET))] == expected
    assert [name for name, _ in record_passes(lambda: tvm.compile(mod, TARGET))] == [*expected, "LowerToVM"]


def test_tir_passes_rewrite_buffers_of_records():
    modules = dict(record_passes(lambda: tvm_npu.build(SHAPES, TARGET)))
    lowered, merged, assigned = ({x.name for x in modules[name]["npu_0"].params} for name in PASS_NAMES[2:5])
    constants = {name for name in lowered if name.endswith("_constant")}
    assert len(constants) > 1 and merged == lowered - constants | {"constants"}
    assert assigned == {"constants", "arena", "shram"}


def test_instruments_time_and_print_every_pass(capfd):
    timing = tvm.ir.instrument.PassTimingInstrument()
    with tvm.transform.PassContext(instruments=[timing, tvm.ir.instrument.PrintAfterAll()]):
        tvm_npu.build(SHAPES, TARGET)
        profile = timing.render()
    assert all(f"ethos-u.{name}" in profile for name in PASS_NAMES)
    assert "ethosu_convolution" in capfd.readouterr().out


def test_disabled_pass_is_refused():
    with tvm.transform.PassContext(disabled_pass=["ethos-u.AssignAddresses"]), pytest.raises(tvm_npu.Refusal):
        tvm_npu.build(SHAPES)


def test_run_codegen_matches_build_for_two_live_models(fallback_path):
    paths = (SHAPES, fallback_path)
    modules = [relax.transform.RunCodegen()(tvm_npu.partition(path, TARGET).module()) for path in paths]
    for path, executable in zip(paths, [tvm.compile(mod, "llvm") for mod in modules], strict=True):
        inputs = generate_inputs(built := tvm_npu.build(path, TARGET))
        assert_outputs_equal(run_vm(executable, inputs), built.run(*inputs))


def test_run_codegen_refuses_budgets():
    with pytest.raises(tvm_npu.Refusal, match="whole model"):
        relax.transform.RunCodegen({"ethos-u": {"sram_budget": 65536}})(tvm_npu.partition(SHAPES).module())


@needs_linker
def test_libraries_run_and_export_in_new_process(tmp_path):
    inputs = generate_inputs(built := tvm_npu.build(SHAPES, TARGET))
    np.save(tmp_path / "input.npy", inputs[0])
    regions = relax.transform.RunCodegen()(tvm_npu.partition(SHAPES, TARGET).module())
    tvm.compile(regions, "llvm").export_library(str(tmp_path / "regions.so"))
    tvm.compile(tvm_npu.load(SHAPES), TARGET).export_library(str(tmp_path / "model.so"))
    code = """if True:
        import numpy, tvm, tvm_npu, sys
        for name in ("regions", "model"):
            library = tvm.runtime.load_module(f"{sys.argv[1]}/{name}.so")
            x = tvm.runtime.tensor(numpy.load(f"{sys.argv[1]}/input.npy"))
            print(tvm.relax.VirtualMachine(library, tvm.cpu())["main"](x).numpy().tolist())
        tvm_npu.export(library, f"{sys.argv[1]}/actual")
    """
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
    assert output.splitlines() == [str(built.run(*inputs)[0].tolist())] * 2
    expected = built.export(tmp_path / "expected")
    assert read_files(tmp_path / "actual" / x.relative_to(tmp_path / "expected") for x in expected) == read_files(
        expected
    )


@pytest.mark.parametrize(("budget", "key"), [("sram_budget", "sram_bytes"), ("cycle_budget", "cycles")])
def test_pipeline_budget_covers_whole_model(fallback_path, budget, key):
    mod = tvm_npu.load(fallback_path)
    with pytest.raises(tvm_npu.Refusal) as expected:
        tvm_npu.build(mod, TARGET, **{budget: 1})
    minimum = int(
        str(expected.value).split("least possible is")[1].replace("an estimated", "").split()[0].replace(",", "")
    )
    assert tvm_npu.build(mod, TARGET, **{budget: minimum}).report[key] == minimum
    tvm.compile(mod, TARGET, relax_pipeline=relax.get_pipeline("ethos-u", **{budget: minimum}))
    with pytest.raises(tvm_npu.Refusal, match=f"{minimum:,}"):
        tvm.compile(mod, TARGET, relax_pipeline=relax.get_pipeline("ethos-u", **{budget: minimum - 1}))


@pytest.mark.parametrize(
    ("make_model", "formats"),
    [(make_cpu_fallback_model, ("c", "mlf", "tflite")), (make_stateful_model, ("c", "raw", "tflite"))],
)
def test_every_entry_exports_same_files(tmp_path, make_model, formats):
    path = save_model(tmp_path, make_model())
    mod = tvm.ir.load_json(tvm.ir.save_json(tvm_npu.load(path)))
    executable = tvm.compile(mod, TARGET, relax_pipeline=relax.get_pipeline("ethos-u", optimise="Size"))
    from_file, from_module = (tvm_npu.build(model, TARGET, optimise="Size") for model in (path, mod))
    for format in formats:
        expected = read_files(from_file.export(tmp_path / "file" / format, format, "net"))
        assert read_files(from_module.export(tmp_path / "module" / format, format, "net")) == expected
        assert read_files(tvm_npu.export(executable, tmp_path / "executable" / format, format, "net")) == expected


def test_modified_module_does_not_use_source_file(fallback_path):
    mod = tvm_npu.load(fallback_path)
    assert tvm_npu.build(mod).graph.tflite
    mod["main"] = mod["main"].with_attr("note", "modified")
    assert tvm_npu.build(mod).graph.tflite is None


def test_export_refuses_cpu_executable(tmp_path):
    with pytest.raises(tvm_npu.Refusal, match="no NPU program"):
        tvm_npu.export(tvm.compile(make_weighted_module(True, scale=1), "llvm"), tmp_path)


@tvm.register_global_func("relax.ext.flip", override=True)
def compile_flip_regions(functions, options, constant_names):
    """A backend whose result differs from its function's body, which shows who computed it."""
    [function] = functions
    x = te.placeholder(function.params[0].ty.shape.values, "int8")
    kernel = te.create_prim_func([x, te.compute(x.shape, lambda *index: ~x[index])])
    return [tirx.build(kernel.with_attr("global_symbol", function.attrs["global_symbol"]), "llvm")]


def make_module_with_claimed_region():
    model, builder = tvm_npu.load(SHAPES)["main"], relax.BlockBuilder()
    x, y = (relax.Var(name, model.params[0].ty) for name in "xy")
    with builder.function("flip_0", [y], {"Codegen": "flip"}):
        builder.emit_func_output(relax.op.permute_dims(y, [0, 2, 1, 3]))
    callee = builder.add_func(model.without_attr("global_symbol"), "model")
    with builder.function("main", [x]):
        with builder.dataflow():
            output = builder.emit_output(callee(builder.get().get_global_var("flip_0")(x)))
        builder.emit_func_output(output)
    return builder.get()


@pytest.mark.parametrize("is_generated", [False, True])
def test_other_backend_keeps_its_region(tmp_path, is_generated):
    mod = make_module_with_claimed_region()
    tvm.ir.assert_structural_equal(tvm_npu.partition(mod).module()["flip_0"], mod["flip_0"])
    mod = relax.transform.RunCodegen()(mod) if is_generated else mod
    [x] = generate_inputs(reference := tvm_npu.build(SHAPES))
    executable, built = tvm.compile(mod, TARGET), tvm_npu.build(mod, TARGET)
    assert_outputs_equal(run_vm(executable, [x]), reference.run(~x))
    assert_outputs_equal(built.run(x), reference.run(~x))
    for export in (built.export, lambda directory: tvm_npu.export(executable, directory)):
        with pytest.raises(tvm_npu.Refusal, match=r"flip_0.*another backend"):
            export(tmp_path)


def make_weighted_module(has_params, scale=0.05):
    builder, values = relax.BlockBuilder(), np.arange(-16, 16, dtype=np.int8).reshape(8, 4)
    x, weights = relax.Var("x", relax.TensorType((1, 8), "int8")), relax.Var("w", relax.TensorType((8, 4), "int8"))
    quantization = relax.const(scale, "float32"), relax.const(0, "int8")
    attrs = {"num_input": 1} | ({"params": [tvm.runtime.tensor(values)]} if has_params else {})
    with builder.function("main", [x, weights], attrs):
        with builder.dataflow():
            product = relax.op.matmul(*(relax.op.dequantize(value, *quantization) for value in (x, weights)))
            output = builder.emit_output(relax.op.quantize(product, *quantization, out_dtype="int8"))
        builder.emit_func_output(output)
    return builder.get()


def test_weights_are_bound_from_params_attribute():
    mod, x = make_weighted_module(True), np.eye(1, 8, dtype=np.int8) * 20
    assert not tvm_npu.partition(mod).reasons
    assert run_vm(tvm.compile(mod, TARGET), [x])[0].tolist() == [[-16, -15, -14, -13]]


@pytest.mark.parametrize("is_bundled", [False, True])
def test_unbound_weights_are_refused(is_bundled):
    mod = relax.transform.BundleModelParams()(make_weighted_module(True)) if is_bundled else make_weighted_module(False)
    with pytest.raises(tvm_npu.Refusal, match="BindParams"):
        tvm.compile(mod, TARGET)
