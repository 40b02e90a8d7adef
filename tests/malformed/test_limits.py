"""Small files that exceed resource limits, and TFLite fields that the importer must not ignore."""

import io
import zipfile
from unittest import mock

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tvm_npu
from relay_patterns.ops.reductions import fast_softmax
from tests.models import TfliteBuilder, assert_exact, build_model
from tests.samples import SHAPES, add_dense
from tir_passes.hardware.registry import get_architecture
from tvm_npu import Refusal
from tvm_npu.cli.npz import read_runs
from tvm_npu.codegen.u55 import vela
from tvm_npu.frontends.tflite import file
from tvm_npu.frontends.tflite.reader import import_tflite
from tvm_npu.runtime.executor import GraphRunner


def build_conv_model(shape, **options):
    m = TfliteBuilder()
    x, w = m.add_input(shape), m.add_weights((1, 3, 3, 1), axis=0)
    return m.serialize_model(
        m.add_op("CONV_2D", [x, w, m.add_bias(x, w)], m.add_tensor(()), strideH=1, strideW=1, **options)
    )


def build_single_op_model(code, shape, *constants, dtype="int8"):
    m = TfliteBuilder()
    x = m.add_input(shape, dtype)
    return m.serialize_model(m.add_op(code, [x, *map(m.add_constant, constants)], m.add_tensor_like(x, ())))


def build_large_input_model():
    m = TfliteBuilder()
    return m.serialize_model(
        *(m.add_op("RELU", [m.add_input((1, 8192, 1024, 16))], m.add_tensor(())) for _ in range(40))
    )


def build_large_constant_model():
    m = TfliteBuilder()
    filled = m.add_op("FILL", [m.add_constant([1 << 27]), m.add_constant(1, "int64")], m.add_tensor((), "int64"))
    return m.serialize_model(filled, add_dense(m, m.add_input((1, 4)), 2))


def build_empty_matmul_model():
    m = TfliteBuilder()
    return m.serialize_model(m.add_op("BATCH_MATMUL", [m.add_input((1, 0)), m.add_input((0, 2))], m.add_tensor((1, 2))))


def build_large_stride_transpose_conv():
    m = TfliteBuilder()
    inputs = [m.add_constant([1, 4000, 4000, 1]), m.add_weights((1, 3, 3, 1), axis=0), m.add_input((1, 2, 2, 1))]
    return m.serialize_model(m.add_op("TRANSPOSE_CONV", inputs, m.add_tensor(()), strideH=2000, strideW=2000))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: build_conv_model((1_000_000, 3, 3, 1)), "'t3' takes the model past the limit of 40,000 NPU layers"),
        (lambda: build_single_op_model("TRANSPOSE", (9,) * 8, [7, 5, 3, 1, 6, 4, 2, 0]), "NPU layers"),
        (build_large_stride_transpose_conv, "NPU layers"),
        (lambda: build_conv_model((1, 1 << 27, 1, 1)), "134,217,728 rows"),
        (lambda: build_conv_model((1, 8, 8, 1), dilationHFactor=1 << 29), "at most 65,536"),
        (lambda: build_single_op_model("RESIZE_NEAREST_NEIGHBOR", (1, 7, 7, 1), [1, 65537]), "65,537 rows or columns"),
        (lambda: build_single_op_model("TILE", (2,), [1 << 27]), "134,217,728 elements"),
        (lambda: build_single_op_model("RESIZE_NEAREST_NEIGHBOR", (1, 7, 7, 1), [0, 3]), "with a positive one"),
        (build_empty_matmul_model, "cannot be multiplied"),
        (build_large_input_model, "bytes of tensors"),
        (build_large_constant_model, "bytes of computed constants"),
        (lambda: build_single_op_model("MAXIMUM", (4,)), "cannot take 1 operand"),
        (lambda: build_single_op_model("LOGICAL_NOT", (4,)), "cannot take operands of int8"),
    ],
)
def test_refusal_names_limit(model, cause):
    with pytest.raises(Refusal, match=cause):
        build_model(model())


def build_softmax_chain(length):
    m = TfliteBuilder()
    x = m.add_input((1, 4), scale=1 / 256, zero_point=-128)
    for _ in range(length):
        x = m.add_op("SOFTMAX", [x], m.add_tensor_like(x), beta=4.0)
    return m.serialize_model(x)


def test_long_graph_over_layer_limit_is_refused_before_partitioning(monkeypatch):
    monkeypatch.setattr("relay_patterns.limits.MAX_LAYERS", 100)
    monkeypatch.setattr("relay_patterns.legalize.layer_limit._MIN_NODE_COUNT", 2)
    assert_exact(build_softmax_chain(2), cpu=False, runs=1)
    with mock.patch("relay_patterns.transform.to_relax") as to_relax, pytest.raises(Refusal, match="100 NPU layers"):
        build_model(build_softmax_chain(20))
    to_relax.assert_not_called()


def test_equal_softmaxes_share_parameter_search():
    fast_softmax._search_newton_biases.cache_clear()
    build_model(build_softmax_chain(3))
    assert fast_softmax._search_newton_biases.cache_info().misses == 1


def test_command_stream_over_hardware_limit_is_refused(monkeypatch):
    with pytest.raises(Refusal, match="16 MiB"):
        vela.create_driver_payload([0] * (1 << 22), get_architecture("ethos-u55-128"))
    emitter = "ethosu.vela.register_command_stream_generator.CommandStreamEmitter"
    monkeypatch.setattr(f"{emitter}.size_in_bytes", lambda _: 1 << 24)
    with pytest.raises(Refusal, match="16 MiB"):
        tvm_npu.build(SHAPES)


@pytest.mark.parametrize("reader", [tvm_npu.explain, lambda path: read_runs(path, ["x"], False)])
def test_archive_size_is_checked_before_extraction(reader, tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w") as archive:
        archive.writestr("x.npy", b"")
        archive.infolist()[0].file_size = 1 << 30
    with pytest.raises(Refusal, match="unpacks to over 512 MiB"):
        reader(tmp_path / "bomb.npz")


def test_npy_shape_larger_than_data_is_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "i1", "fortran_order": False, "shape": (1 << 60,)})
    (tmp_path / "x.npy").write_bytes(header.getvalue())
    with pytest.raises(Refusal, match="numeric arrays"):
        read_runs(tmp_path / "x.npy", ["x"], False)


@pytest.mark.parametrize(
    ("get_table", "fields", "cause"),
    [
        (lambda m: m.graph.tensors[1], {"externalBuffer": 1, "buffer": 0}, "'t1' is stored in another file"),
        (
            lambda m: m.graph.tensors[1].quantization,
            {
                "detailsType": schema.QuantizationDetails.BlockwiseQuantization,
                "details": schema.BlockwiseQuantizationT(),
            },
            "'t1' has blockwise",
        ),
        (lambda m: m.graph.operators[0].builtinOptions, {"quantSpec": [1]}, "custom quantization scheme"),
        (lambda m: m.model, {"metadata": [schema.MetadataT("COMPRESSION_METADATA", 0)]}, "list of compressed tensors"),
        (lambda m: m.graph, {"inputs": [0, 0]}, "listed twice"),
    ],
)
def test_unsupported_semantic_fields_are_refused(get_table, fields, cause):
    m = TfliteBuilder()
    result = add_dense(m, m.add_input((1, 4)), 2)
    vars(get_table(m)).update(fields)
    with pytest.raises(Refusal, match=cause):
        import_tflite(m.serialize_model(result))


def test_custom_options_stored_after_flatbuffer():
    m = TfliteBuilder()
    result = m.add_op("Mine", [m.add_input((1,))], m.add_tensor((1,)), custom=b"")
    vars(m.graph.operators[0]).update(largeCustomOptionsOffset=1000, largeCustomOptionsSize=3, customOptions=None)
    model = file.parse_model(m.serialize_model(result).ljust(1000, b"\0") + b"abc")
    assert bytes(model.subgraphs[0].operators[0].customOptions) == b"abc"


def test_unassigned_uint8_variable_starts_at_zero_point():
    m = TfliteBuilder()
    x, variable = m.add_input((1, 4), "uint8", zero_point=130), m.add_resource_handle("line")
    previous = m.add_op("READ_VARIABLE", [variable], m.add_tensor_like(x))
    m.add_op("ASSIGN_VARIABLE", [variable, x], [])
    [initial_value] = GraphRunner(import_tflite(m.serialize_model(previous))).run(np.ones((1, 4), np.uint8))
    assert initial_value.tolist() == [[130] * 4]


@pytest.mark.parametrize("code", ["EQUAL", "NOT_EQUAL"])
def test_boolean_comparison(code):
    m = TfliteBuilder()
    assert_exact(
        m.serialize_model(
            m.add_op(code, [m.add_input((40,), "bool"), m.add_input((40,), "bool")], m.add_tensor((40,), "bool"))
        ),
        None,
    )
