"""Tests of the .tflite output, run on an emulation of TFLite-Micro."""

import json
from dataclasses import replace

import numpy as np
import pytest
from flatbuffers import flexbuffers

import tvm_npu
from tests.deploy.firmware import assert_runs_match, generate_reference_runs
from tests.deploy.interpreter import DelegateInterpreter, Interpreter
from tests.models import TfliteBuilder, assert_outputs_equal, build_model
from tests.relay_patterns.ops.test_lstm import make_lstm_model
from tests.samples import SHAPES, add_dense, make_cpu_fallback_model, make_stateful_model, save_model
from tvm_npu.frontends import read_graph
from tvm_npu.frontends.tflite import file
from tvm_npu.reference import LITERT, run_reference
from tvm_npu.runtime.executor import generate_random_inputs

NPU_OPCODE = "ethos-u"


def export_and_verify(directory, model, accelerator="ethos-u55-128", runs=2, **options):
    path, _ = build_model(model, accelerator, **options).export(directory, "tflite")
    interpreter = Interpreter(path.read_bytes())
    expected = generate_reference_runs(model, runs)
    assert_runs_match(interpreter, expected)
    if not any(tensor.isVariable for tensor in interpreter.main.tensors):  # The delegate cannot update those.
        assert_runs_match(DelegateInterpreter(path.read_bytes()), expected)
    return interpreter


@pytest.mark.parametrize("accelerator", ["ethos-u55-128", "ethos-u65-256"])
def test_fully_offloaded_model_is_single_operator(tmp_path, accelerator):
    interpreter = export_and_verify(tmp_path, SHAPES.read_bytes(), accelerator, sram_budget="min")
    assert interpreter.operator_codes == [NPU_OPCODE]
    report = json.loads((tmp_path / "report.json").read_text())
    assert 0 <= len(interpreter.arena) - report["sram_bytes"] - report["dram_bytes"] < 32
    [picture] = (interpreter.tensors[index] for index in interpreter.main.inputs)
    assert (picture.name, picture.quantization.zero_point) == ("picture", -128)


def test_cpu_operators_stay_builtins(tmp_path):
    codes = export_and_verify(tmp_path, make_cpu_fallback_model()).operator_codes
    assert (codes[0], sorted(codes[1:-1]), codes[-1]) == (
        NPU_OPCODE,
        ["ARG_MAX", "DEQUANTIZE", "QUANTIZE", "SIN"],
        NPU_OPCODE,
    )


def test_multi_node_operator_stays_single_builtin_at_unaligned_offset(tmp_path):
    builder = TfliteBuilder()
    x = add_dense(builder, builder.add_input((1, 24)), 21)
    tail = builder.add_op(
        "SLICE", [x, builder.add_constant([0, 3]), builder.add_constant([1, 18])], builder.add_tensor_like(x, (1, 18))
    )
    less = builder.add_op(
        "LESS",
        [
            builder.add_op("RESHAPE", [tail, builder.add_constant([2, 9])], builder.add_tensor_like(x, (2, 9))),
            builder.add_input((2, 9)),
        ],
        builder.add_tensor((2, 9), "bool"),
    )
    assert export_and_verify(tmp_path, builder.serialize_model(less, tail)).operator_codes == [NPU_OPCODE, "LESS"]


def test_resource_variable_is_preserved(tmp_path):
    codes = export_and_verify(tmp_path, make_stateful_model(), runs=6).operator_codes
    assert codes == ["CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", NPU_OPCODE, "ASSIGN_VARIABLE"]


def build_delay_lines(zero_points, cpu_operator=None):
    """One resource variable for each zero point. `cpu_operator` computes the next state from the current one."""
    model = TfliteBuilder()
    model.initialize_resources(
        **{f"line{i}": np.arange(i, i + 12, dtype=np.int8)[None] for i in range(len(zero_points))}
    )
    outputs = []
    for i, zero_point in enumerate(zero_points):
        x, handle = model.add_input((1, 12), zero_point=zero_point), model.add_resource_handle(f"line{i}")
        state = model.add_op("READ_VARIABLE", [handle], model.add_tensor_like(x))
        outputs.append(add_dense(model, state, 6))
        if cpu_operator:
            x = model.add_op(cpu_operator, [state], model.add_tensor((1, 12), scale=1 / 128, zero_point=zero_point))
        model.add_op(
            "ASSIGN_VARIABLE",
            [handle, x if cpu_operator else model.add_op("ADD", [state, x], model.add_tensor_like(x))],
            [],
        )
    return model.serialize_model(*outputs)


def remove_npu_operators(data):
    model = file.parse_model(data)
    main = model.subgraphs[0]
    main.operators = [operator for operator in main.operators if file.get_operator_code(model, operator) != NPU_OPCODE]
    return model


def test_reset_restores_zero_points(tmp_path):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    zero_points = (-128, -128, 5, 0)
    source = build_delay_lines(zero_points)
    interpreter = export_and_verify(tmp_path, source, runs=3)
    assert interpreter.operator_codes.count("READ_VARIABLE") == 3

    model = remove_npu_operators(interpreter.data)
    main = model.subgraphs[0]
    main.outputs = [op.outputs[0] for op in main.operators if file.get_operator_code(model, op) == "READ_VARIABLE"]
    micro = runtime.Interpreter.from_bytes(file.serialize_model(model), arena_size=1 << 16)
    micro.invoke()
    assert micro.get_output(0)[:12].tolist() == list(range(12))
    micro.reset()
    micro.invoke()
    for position, index in enumerate(main.outputs):
        interpreter.resources[main.tensors[index].name.encode()] = micro.get_output(position)

    reference = runtime.Interpreter.from_bytes(source, arena_size=1 << 16)
    reference.invoke()
    reference.reset()
    reference.invoke()
    actual = interpreter.run(*[np.zeros((1, 12), np.int8)] * len(zero_points))
    assert_outputs_equal(actual, [reference.get_output(position) for position in range(len(zero_points))])


def test_cpu_operator_reads_and_writes_resource_variable(tmp_path):
    assert (
        "L2_NORMALIZATION"
        in export_and_verify(tmp_path, build_delay_lines([0], "L2_NORMALIZATION"), runs=3).operator_codes
    )


def test_unaligned_cpu_results_reach_npu(tmp_path):
    model = TfliteBuilder()
    parts = [
        model.add_op("QUANTIZE", [model.add_input((1, size), "float32")], model.add_tensor((1, size), scale=1 / 128))
        for size in (3, 5, 7)
    ]
    joined = model.add_op("CONCATENATION", parts, model.add_tensor_like(parts[0], (1, 15)), axis=1)
    export_and_verify(tmp_path, model.serialize_model(add_dense(model, joined, 4)))


@pytest.mark.parametrize("accelerator", ["ethos-u55-128", "ethos-u85-256"])
def test_reshape_between_cpu_operators(tmp_path, accelerator):
    model = TfliteBuilder()
    x = model.add_op("QUANTIZE", [model.add_input((2, 6), "float32")], model.add_tensor((2, 6), scale=1 / 128))
    x = model.add_op("RESHAPE", [x, model.add_constant([3, 4])], model.add_tensor_like(x, (3, 4)))
    source = model.serialize_model(model.add_op("L2_NORMALIZATION", [x], model.add_tensor_like(x)))
    export_and_verify(tmp_path, source, accelerator)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_detection_postprocess_runs_in_tflite_micro(tmp_path, dtype):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    model = TfliteBuilder()
    is_quantized = dtype == "uint8"
    offsets = model.add_input((1, 20, 4), dtype, 0.02 if is_quantized else None, 128)
    scores = model.add_input((1, 20, 3), "uint8", 1 / 256)
    anchors = model.rng.integers(20, 100, (20, 4))
    anchors = (
        model.add_constant(anchors, dtype, scale=1 / 256) if is_quantized else model.add_constant(anchors / 256, dtype)
    )
    options = {f"{key}_scale": 5.0 for key in "yxhw"} | {
        "num_classes": 2,
        "max_detections": 3,
        "max_classes_per_detection": 1,
        "nms_score_threshold": 0.0,
        "nms_iou_threshold": 0.9,
    }
    outputs = [model.add_tensor((), "float32") for _ in range(4)]
    code = "TFLite_Detection_PostProcess"
    source = model.serialize_model(
        *model.add_op(code, [offsets, scores, anchors], outputs, custom=flexbuffers.Dumps(options))
    )
    built = build_model(source)
    path, report_path = built.export(tmp_path, "tflite")
    cpu_operators = [entry["op"] for entry in json.loads(report_path.read_text())["cpu_ops"]]
    assert cpu_operators == ["DEQUANTIZE"] * (1 + is_quantized) + [code]
    runs = generate_random_inputs(built.graph.inputs, 1, seed=0)
    micro = runtime.Interpreter.from_bytes(path.read_bytes(), arena_size=1 << 16)
    for position, value in enumerate(runs[0]):
        micro.set_input(value, position)
    micro.invoke()
    [expected] = run_reference(source, runs, engine=LITERT)
    assert expected.outputs[3] == 3
    assert_outputs_equal([micro.get_output(position) for position in range(4)], expected.outputs)


def test_variable_tensors_survive_final_cpu_operator(tmp_path):
    assert export_and_verify(tmp_path, make_lstm_model(), runs=4).operator_codes == [NPU_OPCODE]
    builder = TfliteBuilder()
    builder.model = file.parse_model(make_lstm_model())
    [builder.graph] = builder.model.subgraphs
    [y] = builder.graph.outputs
    model = builder.serialize_model(
        builder.add_op("DEQUANTIZE", [y], builder.add_tensor(builder.get_shape(y), "float32"))
    )
    assert export_and_verify(tmp_path, model, runs=4).operator_codes == [NPU_OPCODE, "DEQUANTIZE", NPU_OPCODE]


def test_lstm_state_persists_under_nxp_delegate(tmp_path):
    interpreter = export_and_verify(tmp_path, make_lstm_model(), "ethos-u65-256", runs=4, board="nxp-imx93")
    assert not any(tensor.isVariable for tensor in interpreter.main.tensors)


def test_cpu_operators_require_tflite_source(tmp_path):
    built = tvm_npu.build(replace(read_graph(save_model(tmp_path, make_cpu_fallback_model())), tflite=None))
    with pytest.raises(tvm_npu.Refusal, match="Use --output-format c"):
        built.export(tmp_path / "output", "tflite")
    assert not (tmp_path / "output").exists()


@pytest.mark.parametrize("name", ["ds_cnn_l", "microwakeword_okay_nabu"])
def test_public_models(tmp_path, corpus, name):
    export_and_verify(tmp_path, (corpus / "models" / f"{name}.tflite").read_bytes())
