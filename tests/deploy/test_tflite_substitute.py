"""The .tflite output keeps all that firmware can see of the source file, and passes other operators through."""

import json

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tvm_npu
from tests.deploy.firmware import assert_runs_match, generate_reference_runs
from tests.deploy.interpreter import Interpreter
from tests.models import TfliteBuilder, assert_outputs_equal
from tests.relay_patterns.ops.test_lstm import make_lstm_model
from tests.samples import add_dense, make_stateful_model, save_model
from tir_passes.hardware.system import load_system
from tvm_npu.backend.memory_options import MemoryOptions
from tvm_npu.backend.options import CompileOptions
from tvm_npu.cli.main import main
from tvm_npu.deploy.tflite_build import compile_file
from tvm_npu.frontends.tflite import file
from tvm_npu.reference import run_reference

NPU_OPCODE = "ethos-u"


def compile_to_tflite(directory, model, *flags):
    path, output_directory = save_model(directory, model), directory / "output"
    assert main(["compile", str(path), "--output-format", "tflite", "--output-dir", str(output_directory), *flags]) == 0
    return (output_directory / "default.tflite").read_bytes()


def read_report(directory):
    return json.loads((directory / "output" / "report.json").read_text())


def list_codes(model, index):
    return [file.get_operator_code(model, operator) for operator in model.subgraphs[index].operators]


def generate_input(*shape, seed=0):
    return np.random.default_rng(seed).integers(-128, 128, shape).astype(np.int8)


def start_subgraph(builder, name):
    builder.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[], name=name)
    builder.model.subgraphs.append(builder.graph)
    return len(builder.model.subgraphs) - 1


def add_signature(builder, key, *outputs):
    builder.graph.outputs = list(outputs)
    inputs, outputs = (
        [schema.TensorMapT(f"{prefix}{position}", index) for position, index in enumerate(indices)][::-1]
        for prefix, indices in (("in", builder.graph.inputs), ("out", outputs))
    )
    definition = schema.SignatureDefT(inputs, outputs, key, builder.model.subgraphs.index(builder.graph))
    builder.model.signatureDefs = [*(builder.model.signatureDefs or ()), definition]


def describe_interface(model):
    def describe_tensor(subgraph, index):
        tensor = model.subgraphs[subgraph].tensors[index]
        return tensor.stored_name, tensor.shape, tensor.type, file.get_scales(tensor).tolist()

    return (
        [(x.name, [describe_tensor(i, j) for j in x.inputs + x.outputs]) for i, x in enumerate(model.subgraphs)],
        [
            (x.signatureKey, [(e.name, describe_tensor(x.subgraphIndex, e.tensorIndex)) for e in x.inputs + x.outputs])
            for x in model.signatureDefs
        ],
        [(x.name, bytes(model.buffers[x.buffer].data)) for x in model.metadata if x.name != b"OfflineMemoryAllocation"],
    )


def test_metadata_signatures_and_names_are_preserved(tmp_path):
    builder = TfliteBuilder()
    add_signature(builder, "embed", add_dense(builder, builder.add_input((1, 16), name=b"caf\xe9"), 4))
    start_subgraph(builder, "second")
    first, second = (builder.add_input((1, size), name="same") for size in (8, 12))
    add_signature(builder, "serving_default", add_dense(builder, second, 3), add_dense(builder, first, 5), first)
    entries = [("labels", b"yes\0no"), ("labels", b"up"), ("OfflineMemoryAllocation", bytes(12))]
    builder.model.metadata = [
        schema.MetadataT(name, builder.graph.tensors[builder.add_constant(np.frombuffer(data, np.uint8))].buffer)
        for name, data in entries
    ]
    source = file.serialize_model(builder.model)
    data = compile_to_tflite(tmp_path, source)
    assert describe_interface(file.parse_model(data)) == describe_interface(file.parse_model(source))
    assert read_report(tmp_path)["signature"] == "serving_default"
    for index, signature in enumerate(("embed", "serving_default")):
        built, interpreter = tvm_npu.build(tmp_path / "model.tflite", signature=signature), Interpreter(data, index)
        inputs = [generate_input(*x.shape) for x in built.graph.inputs]
        assert interpreter.operator_codes == [NPU_OPCODE]
        assert_outputs_equal(interpreter.run(*inputs), built.run(*inputs))
    assert tvm_npu.build(tmp_path / "model.tflite").export(tmp_path / "api", "tflite")[0].read_bytes() == data
    selected = file.parse_model(compile_to_tflite(tmp_path, source, "--signature", "embed"))
    assert (len(selected.subgraphs), [x.signatureKey for x in selected.signatureDefs]) == (1, [b"embed"])


def test_custom_operators_keep_options_order_and_unsupported_types(tmp_path):
    def build_model(has_custom_operators):
        builder = TfliteBuilder()
        x = add_dense(builder, builder.add_input((1, 24)), 16)
        if has_custom_operators:
            builder.add_op("Log", [x], [], custom=b"\x01")
            noise = builder.add_op("Noise", [], builder.add_tensor((1, 16), "uint64"), custom=b"\x02\x00")
            x = builder.add_op("Mix", [x, noise], builder.add_tensor_like(x), custom=b"\x03")
            return builder.serialize_model(add_dense(builder, x, 5), noise)
        return builder.serialize_model(add_dense(builder, x, 5), x)

    calls = []
    kernels = {
        "Log": lambda x: calls.append(x.copy()) or [],
        "Noise": lambda: [np.full((1, 16), 1 << 40)],
        "Mix": lambda x, noise: [x * (noise >> 40).astype(np.int8)],
    }
    interpreter = Interpreter(compile_to_tflite(tmp_path, build_model(True)), custom_kernels=kernels)
    assert interpreter.operator_codes == [NPU_OPCODE, "Log", "Noise", "Mix", NPU_OPCODE]
    assert [bytes(op.customOptions) for op in interpreter.main.operators[1:4]] == [b"\x01", b"\x02\x00", b"\x03"]
    [expected] = run_reference(build_model(False), [[x := generate_input(1, 24)]])
    result, noise = interpreter.run(x)
    assert_outputs_equal([result, *calls], expected.outputs)
    assert noise.dtype == np.uint64
    report = read_report(tmp_path)
    assert ([op["op"] for op in report["cpu_ops"]], len(report["inputs"])) == (["Log", "Noise", "Mix"], 1)
    with pytest.raises(tvm_npu.Refusal, match=r"no kernel.*'Log'"):
        tvm_npu.build(tmp_path / "model.tflite")


def build_loop_model():
    """Return dense layers before, in and after a loop whose trip count is an input."""
    builder = TfliteBuilder()
    x, count = add_dense(builder, builder.add_input((1, 24)), 16), builder.add_input((1,), "int32")
    results = [builder.add_tensor_like(count), builder.add_tensor_like(x)]
    builder.add_op("WHILE", [count, x], results, condSubgraphIndex=1, bodySubgraphIndex=2)
    builder.graph.outputs = [add_dense(builder, results[1], 5), add_dense(builder, x, 7)]
    for name in ("condition", "body"):
        start_subgraph(builder, name)
        count, x = builder.add_input((1,), "int32"), builder.add_input((1, 16), scale=0.1, zero_point=3)
        if name == "condition":
            outputs = [builder.add_op("GREATER", [count, builder.add_constant([0])], builder.add_tensor((1,), "bool"))]
        else:
            next_count = builder.add_op("SUB", [count, builder.add_constant([1])], builder.add_tensor_like(count))
            outputs = [next_count, add_dense(builder, x, 16)]
        builder.graph.outputs = outputs
    return file.serialize_model(builder.model)


@pytest.mark.parametrize("accelerator", ["ethos-u55-128", "ethos-u65-256"])
def test_loop_passes_through_and_its_body_is_offloaded(tmp_path, accelerator):
    source = build_loop_model()
    interpreter = Interpreter(compile_to_tflite(tmp_path, source, "--accelerator-config", accelerator))
    assert [list_codes(interpreter.model, index) for index in range(3)] == [
        [NPU_OPCODE, "WHILE", NPU_OPCODE],
        ["GREATER"],
        [NPU_OPCODE],
    ]
    runs = [[generate_input(1, 24, seed=count), np.array([count], np.int32)] for count in (0, 3)]
    for inputs, expected in zip(runs, run_reference(source, runs), strict=True):
        assert_outputs_equal(interpreter.run(*inputs), expected.outputs)
    report = read_report(tmp_path)
    assert 0 <= len(interpreter.arena) - report["sram_bytes"] - report["dram_bytes"] < 32


def test_sram_budget_covers_callees(tmp_path, capsys):
    compile_to_tflite(tmp_path, build_loop_model(), "--optimise", "Size")
    report = read_report(tmp_path)
    arguments = [str(tmp_path / "model.tflite"), "--output-format", "tflite", "--output-dir", str(tmp_path / "output")]
    assert main(["compile", *arguments, "--sram-budget", str(report["subgraphs"][0]["sram_bytes"])]) == 2
    assert "Other subgraphs take" in capsys.readouterr().err


def test_signatures_share_resource_variables(tmp_path):
    builder = TfliteBuilder()
    builder.model = file.parse_model(make_stateful_model())
    builder.graph = builder.model.subgraphs[0]
    add_signature(builder, "serving_default", *builder.graph.outputs)
    index = start_subgraph(builder, "load")
    value = builder.add_input((1, 12))
    builder.add_op("ASSIGN_VARIABLE", [builder.add_resource_handle("line"), value], [])
    add_signature(builder, "load")
    interpreter = Interpreter(compile_to_tflite(tmp_path, file.serialize_model(builder.model)))
    runs = generate_reference_runs(make_stateful_model(), 3)
    assert NPU_OPCODE in interpreter.operator_codes
    for _ in range(2):
        for inputs, expected in runs:
            assert_outputs_equal(interpreter.run(*inputs), expected)
        interpreter.call_subgraph(index, np.arange(12, dtype=np.int8)[None])


def test_lstm_state_survives_other_signature(tmp_path):
    builder = TfliteBuilder()
    builder.model = file.parse_model(make_lstm_model())
    index = start_subgraph(builder, "other")
    add_signature(builder, "other", add_dense(builder, builder.add_input((1, 2048)), 4))
    interpreter = Interpreter(compile_to_tflite(tmp_path, file.serialize_model(builder.model)))
    for inputs, expected in generate_reference_runs(make_lstm_model(), 3):
        assert_outputs_equal(interpreter.run(*inputs), expected)
        interpreter.call_subgraph(index, generate_input(1, 2048))


def test_transpose_moved_across_cpu_operator(tmp_path):
    builder = TfliteBuilder()
    axes, inputs = builder.add_constant([0, 3, 1, 2]), [builder.add_input((1, 4, 5, 6), scale=x) for x in (0.1, 0.2)]
    first, second = (builder.add_op("TRANSPOSE", [x, axes], builder.add_tensor_like(x, (1, 6, 4, 5))) for x in inputs)
    mask = builder.add_op("GREATER", [first, second], builder.add_tensor((1, 6, 4, 5), "bool"))
    source = builder.serialize_model(builder.add_op("SELECT_V2", [mask, first, first], builder.add_tensor_like(first)))
    assert_runs_match(Interpreter(compile_to_tflite(tmp_path, source)), generate_reference_runs(source, 2))


@pytest.mark.parametrize("flags", [("--integer-io",), ("--nhwc",), ("--integer-io", "--nhwc")], ids=" ".join)
def test_io_options_apply_with_cpu_operators(tmp_path, flags):
    builder = TfliteBuilder()
    x = builder.add_op("QUANTIZE", [builder.add_input((1, 3, 4, 5), "float32")], builder.add_tensor((1, 3, 4, 5)))
    x = builder.add_op("L2_NORMALIZATION", [x], builder.add_tensor((1, 3, 4, 5), scale=1 / 128))
    source = builder.serialize_model(builder.add_op("DEQUANTIZE", [x], builder.add_tensor((1, 3, 4, 5), "float32")))
    data = compile_to_tflite(tmp_path, source, *flags)
    built = tvm_npu.build(tmp_path / "model.tflite", integer_io="--integer-io" in flags, nhwc="--nhwc" in flags)
    [x] = built.graph.inputs
    value = generate_input(*x.shape).astype(x.dtype)
    assert_outputs_equal(Interpreter(data).run(value), built.run(value))
    assert built.export(tmp_path / "api", "tflite")[0].read_bytes() == data


def test_data_dependent_shape_keeps_its_users_on_cpu(tmp_path):
    builder = TfliteBuilder()
    indices = builder.add_op("WHERE", [builder.add_input((6,), "bool")], builder.add_tensor((1, 1), "int64"))
    total = builder.add_op("CAST", [indices], builder.add_tensor((1, 1), "int32"))
    doubled = builder.add_op("ADD", [total, total], builder.add_tensor_like(total))
    for index in (indices, total, doubled):
        builder.graph.tensors[index].shapeSignature = [-1, 1]
    source = builder.serialize_model(doubled, add_dense(builder, builder.add_input((1, 8)), 4))
    model = file.parse_model(compile_to_tflite(tmp_path, source))
    assert sorted(list_codes(model, 0)) == ["ADD", "CAST", "WHERE", NPU_OPCODE]
    assert list(model.subgraphs[0].tensors[model.subgraphs[0].outputs[0]].shapeSignature) == [-1, 1]


def test_recursive_subgraphs_are_refused(tmp_path, capsys):
    model = file.parse_model(build_loop_model())
    model.subgraphs[0].operators[1].builtinOptions.bodySubgraphIndex = 0
    path = save_model(tmp_path, file.serialize_model(model))
    assert main(["compile", str(path), "--output-format", "tflite", "--output-dir", str(tmp_path / "output")]) == 2
    assert "malformed" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["streamed_input", "external_inputs", "resident_weights"])
def test_option_that_format_cannot_express_is_refused(tmp_path, option):
    options = CompileOptions(load_system(), memory=MemoryOptions(**{option: True}))
    with pytest.raises(tvm_npu.Refusal, match=option.replace("_", "-")):
        compile_file(save_model(tmp_path, make_stateful_model()), options)
