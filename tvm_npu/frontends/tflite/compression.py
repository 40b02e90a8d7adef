"""Decompresses the constants that TFLite-Micro decodes at run time, so that the NPU's encoder can compress them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import number_types
from flatbuffers.table import Table

from relay_patterns import limits
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.common import add_error_context
from tvm_npu.frontends.tflite import file
from tvm_npu.frontends.tflite.operation import TfliteOp, register_converter, register_float_converter

DECODE_CODE = "TFLM_DECODE"
_METADATA_NAME = b"COMPRESSION_METADATA"
# The ancillary tensor of DECODE starts with a header. These are byte offsets in it.
_METHOD, _HEADER_VERSION, _METHOD_VERSION, _PARAMETERS, _TABLE_STRIDE, _HEADER_BYTES = 0, 1, 4, 5, 6, 16
_PER_TENSOR_AXIS = 15
_MAX_HUFFMAN_INDEX_BITS = 16


def decompress_constants(model: Any) -> None:
    """Store each compressed constant as plain data, and remove the DECODE operators of the standard methods."""
    decompress_listed_tensors(model)
    jobs = []
    for subgraph in model.subgraphs:
        retained = []
        for position, operator in enumerate(subgraph.operators):
            with add_error_context(f"Operator {position} ({DECODE_CODE})"):
                if not (operands := _get_decodable_operands(model, subgraph, operator)):
                    retained.append(operator)
                    continue
                for index, encoded, ancillary in zip(operator.outputs, operands[::2], operands[1::2], strict=True):
                    tensor, header = subgraph.tensors[index], ancillary[:_HEADER_BYTES].tolist()
                    decode = partial(_DECODERS[header[_METHOD]], tensor, encoded, header, ancillary[_HEADER_BYTES:])
                    jobs.append((tensor, decode))
        subgraph.operators = retained
    _store_constants(model, jobs)


def decompress_listed_tensors(model: Any) -> None:
    """Decompress the tensors that the metadata lists, which is the format from before the DECODE operator."""
    for entry in [entry for entry in model.metadata or () if entry.name == _METADATA_NAME]:
        jobs = []
        with add_error_context("The list of compressed tensors"):
            for subgraph_index, tensor_index, table_buffer, bit_width in _parse_metadata(model.buffers[entry.buffer]):
                tensor = model.subgraphs[subgraph_index].tensors[tensor_index]
                encoded, tables = model.buffers[tensor.buffer].data, model.buffers[table_buffer].data
                axis = _get_quantized_axis(tensor)
                jobs.append((tensor, partial(_look_up_values, tensor, encoded, tables, bit_width, axis)))
        _store_constants(model, jobs)
        model.metadata.remove(entry)


def _store_constants(model: Any, jobs: Sequence[tuple[Any, Callable[[], Array]]]) -> None:
    """Each job is a tensor and the function that decodes its values."""
    element_count = sum(math.prod(tensor.shape) for tensor, _ in jobs)
    limits.check_count("elements of compressed constants", element_count, limits.MAX_TENSOR_ELEMENTS)
    for tensor, decode in jobs:
        with add_error_context(f"The compressed tensor {tensor.name!r}"):
            values = decode().astype(_get_dtype(tensor))
        tensor.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT(values.ravel().view(np.uint8)))


@register_converter(DECODE_CODE)
@register_float_converter(DECODE_CODE)
def refuse_unknown_decoder(op: TfliteOp) -> NoReturn:
    raise Refusal(
        "Its inputs are not constants in version 1 of the lookup table, Huffman or pruning format. Give the .tflite "
        "from before the compression, or use `--output-format tflite`, which leaves it to the interpreter."
    )


def _get_decodable_operands(model: Any, subgraph: Any, operator: Any) -> list[Any]:
    """Return the bytes of each input of a DECODE whose methods are all known, and an empty list otherwise."""
    if file.get_operator_code(model, operator) != DECODE_CODE:
        return []
    operands: list[Any] = [file.get_buffer_data(model, subgraph.tensors[index]) for index in operator.inputs]
    is_known = all(x is not None for x in operands) and all(
        header[_METHOD] in _DECODERS and header[_HEADER_VERSION] == header[_METHOD_VERSION] == 1
        for header in operands[1::2]
    )
    return operands if is_known else []


def _parse_metadata(buffer: Any) -> list[tuple[int, int, int, int]]:
    """Return the subgraph, tensor, table buffer and index width of each tensor in the FlatBuffer of `buffer`."""
    data = bytes(buffer.data)

    def read_scalar(table: Table, field: int, flags: Any, default: int = 0) -> int:
        return int(table.GetSlot(4 + 2 * field, default, flags))

    def read_tables(table: Table, field: int) -> list[Table]:
        offset = table.Offset(4 + 2 * field)
        count = table.VectorLen(offset) if offset else 0
        limits.check_count("compressed tensors", count, limits.MAX_TENSORS)
        return [Table(data, table.Indirect(table.Vector(offset) + 4 * i)) for i in range(count)]

    root = Table(data, int.from_bytes(data[:4], "little"))
    if (version := read_scalar(root, 0, number_types.Uint32Flags, 1)) != 1:
        raise Refusal(f"It has version {version}, not 1. Give the .tflite from before the compression.")
    return [
        (
            index,
            read_scalar(entry, 0, number_types.Int32Flags),
            read_scalar(entry, 1, number_types.Uint32Flags),
            read_scalar(entry, 2, number_types.Uint8Flags),
        )
        for index, subgraph in enumerate(read_tables(root, 1))
        for entry in read_tables(subgraph, 0)
    ]


def _get_dtype(tensor: Any) -> np.dtype[Any]:
    return np.dtype(file.TYPES[tensor.type])


def _get_quantized_axis(tensor: Any) -> int | None:
    return int(tensor.quantization.quantizedDimension) if file.get_scales(tensor).size > 1 else None


def _get_channel_indices(tensor: Any, axis: int | None) -> Array:
    """Return the index along `axis` of each element, as an array that broadcasts against `tensor`."""
    return np.zeros((), np.intp) if axis is None else np.indices(tensor.shape, sparse=True)[axis]


def _look_up_values(
    tensor: Any, encoded: Array, tables: Array, bit_width: int, axis: int | None, stride: int | None = None
) -> Array:
    """`encoded` has packed indices, high bit first. Each index of `axis` has a table of `stride` values."""
    values, size = tables.view(_get_dtype(tensor)), math.prod(tensor.shape)
    bits = np.unpackbits(encoded)[: size * bit_width].reshape(size, bit_width)
    indices = (np.packbits(bits, axis=1) >> 8 - bit_width).reshape(tensor.shape)
    stride = stride or len(values) // (1 if axis is None else tensor.shape[axis])
    return np.asarray(values[_get_channel_indices(tensor, axis) * stride + indices])


def _decode_lookup_tables(tensor: Any, encoded: Array, header: list[int], tables: Array) -> Array:
    (stored_axis, bit_width), stride = divmod(header[_PARAMETERS], 16), header[_TABLE_STRIDE]
    axis = None if stored_axis == _PER_TENSOR_AXIS else stored_axis
    table_count = len(tables) // (stride * _get_dtype(tensor).itemsize)
    if axis == 0 and (_get_quantized_axis(tensor) or tensor.shape[:1] != [table_count]):
        axis = _get_quantized_axis(tensor)  # Files from before the axis field have 0 there.
    return _look_up_values(tensor, encoded, tables, bit_width & 7, axis, stride)


def _decode_pruned(tensor: Any, encoded: Array, header: list[int], values: Array) -> Array:
    """Each bit of `encoded` tells whether an element is the next of `values`, or else the zero point."""
    is_stored = np.unpackbits(encoded)[: math.prod(tensor.shape)].reshape(tensor.shape).astype(bool)
    zero_points = file.get_zero_points(tensor)
    channels = _get_channel_indices(tensor, _get_quantized_axis(tensor) if len(zero_points) > 1 else None)
    result: Array = np.full(tensor.shape, zero_points[channels], _get_dtype(tensor))
    result[is_stored] = values[: is_stored.sum() * result.itemsize].view(result.dtype)
    return result


def _decode_huffman(tensor: Any, encoded: Array, header: list[int], tables: Array) -> Array:
    """Walk nested tables, which the next bits of `encoded` index.

    An entry has a flag, a 4-bit count and a value. With the flag, they are the bits to consume and the symbol. Without
    it, they are the index width of a nested table minus 1, and that table's distance from the entry.
    """
    entry_dtype = np.dtype("<u4" if header[_PARAMETERS] & 1 else "<u2")
    entries, value_bits = (
        tables[: len(tables) // entry_dtype.itemsize * entry_dtype.itemsize],
        entry_dtype.itemsize * 8 - 5,
    )
    fields = [divmod(entry, 1 << value_bits) for entry in entries.view(entry_dtype).tolist()]
    data, position, symbols = bytes(encoded), 0, list[int]()
    for _ in range(math.prod(tensor.shape)):
        offset, width = 0, (header[_PARAMETERS] >> 4) + 1
        while True:
            if position >= 8 * len(data):
                raise Refusal(f"Its Huffman codes end after {len(symbols)} values. {file.MALFORMED_MESSAGE}")
            window = int.from_bytes(data[position // 8 : position // 8 + 3].ljust(3, b"\0"))
            offset += window >> 24 - position % 8 - width & (1 << width) - 1
            flag_and_count, value = fields[offset]
            is_symbol, count = divmod(flag_and_count, _MAX_HUFFMAN_INDEX_BITS)
            if is_symbol:
                break
            position, offset, width = position + width, offset + value, count + 1
        position += min(count, width)
        symbols.append(value)
    return np.array(symbols, np.uint32)


_DECODERS: dict[int, Callable[[Any, Array, list[int], Array], Array]] = {
    0: _decode_lookup_tables,
    1: _decode_huffman,
    2: _decode_pruned,
}
