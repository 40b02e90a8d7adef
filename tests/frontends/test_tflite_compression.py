"""Constants that are compressed for TFLite-Micro, against its DECODE kernel."""

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.deploy.firmware import assert_runs_match, generate_reference_runs
from tests.deploy.interpreter import Interpreter
from tests.deploy.test_tflite_substitute import compile_to_tflite
from tests.models import TfliteBuilder, assert_exact
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.tflite.reader import import_tflite
from tvm_npu.reference import MICRO

LOOKUP, HUFFMAN, PRUNING, CUSTOM = 0, 1, 2, 200
PER_TENSOR = 15
SHAPE = (6, 3, 5)


def pack_indices(indices, bit_width):
    return np.packbits(np.unpackbits(indices.astype(np.uint8).reshape(-1, 1), axis=1)[:, 8 - bit_width :])


def add_decode(builder, output, method, encoded, tables, parameters=0, stride=0):
    header = np.array([method, 1, 0, 0, 1, parameters, stride, *[0] * 9], np.uint8)
    ancillary = np.concatenate([header, tables.ravel().view(np.uint8)])
    operands = [builder.add_constant(np.pad(encoded, (0, 8))), builder.add_constant(ancillary)]
    return builder.add_op("TFLM_DECODE", operands, output, custom=b"")


def add_lookup_decode(builder, output, dtype, bit_width, axis, method=LOOKUP):
    shape, stride = builder.get_shape(output), max((1 << bit_width) - 1, 2)
    tables = builder.rng.integers(-127, 128, (1 if axis == PER_TENSOR else shape[axis], stride)).astype(dtype)
    encoded = pack_indices(builder.rng.integers(0, stride, shape), bit_width)
    return add_decode(builder, output, method, encoded, tables, axis << 4 | bit_width, stride)


def assert_decoded_exactly(builder, outputs):
    model = builder.serialize_model(builder.add_input((1,)), *outputs)
    assert all(x.data is not None for x in import_tflite(model).outputs[1:])
    assert_exact(model, accelerator=None, runs=1, engine=MICRO)


def test_lookup_tables_match_reference():
    builder, outputs = TfliteBuilder(), []
    for bit_width, dtype in enumerate(("bool", "int8", "int8", "int16", "int32", "int64", "float32"), 1):
        outputs.append(add_lookup_decode(builder, builder.add_tensor(SHAPE, dtype), dtype, bit_width, PER_TENSOR))
    for axis in (0, 2):
        output = builder.add_tensor(SHAPE, scale=[0.1] * SHAPE[axis], axis=axis)
        outputs.append(add_lookup_decode(builder, output, "int8", 4, axis))
    assert_decoded_exactly(builder, outputs)


def test_pruning_matches_reference():
    builder, outputs = TfliteBuilder(), []
    tensors = [("int8", builder.add_tensor(SHAPE, zero_point=-9))]
    tensors += [(dtype, builder.add_tensor(SHAPE, dtype)) for dtype in ("int16", "int64", "float32")]
    for dtype, output in tensors:
        is_stored = builder.rng.random(SHAPE) < 0.4
        values = builder.rng.integers(-127, 128, is_stored.sum()).astype(dtype)
        outputs.append(add_decode(builder, output, PRUNING, np.packbits(is_stored), values))
    assert_decoded_exactly(builder, outputs)


@pytest.mark.parametrize(("dtype", "entry_dtype"), [("int8", "uint16"), ("int8", "uint32"), ("int16", "uint32")])
def test_huffman_codes_match_reference(dtype, entry_dtype):
    builder, value_bits = TfliteBuilder(), np.iinfo(entry_dtype).bits - 5
    a, b, c, d, e = builder.rng.integers(0, 1 << np.iinfo(dtype).bits, 5)
    # The codes are 0, 10, 110, 1110 and 1111. The last three are in a nested table, one entry after its link.
    fields = [(17, a), (17, a), (18, b), (1, 1), (17, c), (17, c), (18, d), (18, e)]
    tables = np.array([count << value_bits | value for count, value in fields], entry_dtype)
    encoded = builder.rng.integers(0, 256, 48).astype(np.uint8)
    output = builder.add_tensor(SHAPE, dtype)
    assert_decoded_exactly(
        builder, [add_decode(builder, output, HUFFMAN, encoded, tables, 16 + (entry_dtype == "uint32"))]
    )


def add_dense_layer(builder, weights):
    x = builder.add_input((1, 16))
    return builder.add_op("FULLY_CONNECTED", [x, weights, builder.add_bias(x, weights)], builder.add_tensor((1, 6)))


def add_weight_tensor(builder):
    return builder.add_tensor((6, 16), scale=builder.rng.uniform(0.001, 0.002, 6))


def test_decoded_weights_run_on_npu(tmp_path):
    builder = TfliteBuilder()
    weights = add_lookup_decode(builder, add_weight_tensor(builder), "int8", 3, 0)
    model = builder.serialize_model(add_dense_layer(builder, weights))
    assert_exact(model)
    interpreter = Interpreter(compile_to_tflite(tmp_path, model))
    assert interpreter.operator_codes == ["ethos-u"]
    assert_runs_match(interpreter, generate_reference_runs(model, 1))


def test_unknown_method_is_left_to_interpreter(tmp_path):
    builder = TfliteBuilder()
    weights = add_lookup_decode(builder, builder.add_tensor((6, 16), scale=0.002), "int8", 3, 0, CUSTOM)
    model = builder.serialize_model(add_dense_layer(builder, weights))
    with pytest.raises(Refusal, match=r"TFLM_DECODE.*lookup table, Huffman or pruning"):
        import_tflite(model)
    assert "TFLM_DECODE" in Interpreter(compile_to_tflite(tmp_path, model)).operator_codes


def test_tensors_listed_in_metadata_are_decompressed():
    builder, metadata = TfliteBuilder(), flatbuffers.Builder()
    weights, buffers = add_weight_tensor(builder), builder.model.buffers
    tables, indices = builder.rng.integers(-127, 128, (6, 7)).astype(np.int8), builder.rng.integers(0, 7, (6, 16))
    builder.graph.tensors[weights].buffer = len(buffers)
    buffers += [schema.BufferT(pack_indices(indices, 3)), schema.BufferT(tables.ravel().view(np.uint8))]
    metadata.StartObject(3)
    metadata.PrependInt32Slot(0, weights, 0)
    metadata.PrependUint32Slot(1, len(buffers) - 1, 0)
    metadata.PrependUint8Slot(2, 3, 0)
    table = metadata.EndObject()
    for field in (0, 1):  # The tensors of a subgraph, then the subgraphs of the root.
        metadata.StartVector(4, 1, 4)
        metadata.PrependUOffsetTRelative(table)
        vector = metadata.EndVector()
        metadata.StartObject(2)
        metadata.PrependUOffsetTRelativeSlot(field, vector, 0)
        table = metadata.EndObject()
    metadata.Finish(table)
    builder.model.metadata = [schema.MetadataT("COMPRESSION_METADATA", len(buffers))]
    buffers.append(schema.BufferT(np.frombuffer(metadata.Output(), np.uint8)))
    model = builder.serialize_model(add_dense_layer(builder, weights))
    [dense] = (node for node in import_tflite(model).nodes if node.op.name == "qnn.dense")
    np.testing.assert_array_equal(dense.inputs[1].data, np.take_along_axis(tables, indices, 1))
    assert_exact(model)
