"""Gathers rows with an indexed DMA transfer, for an NPU that has one."""

import math
from collections.abc import Callable

import numpy as np

from relay_patterns.emit.alu import emit_binary, emit_widening_cast
from relay_patterns.emit.builder import LayerBuilder
from tir_passes.hardware.accelerator import Op
from tir_passes.ir.views import View

INDEX_TYPES = ("int8", "uint8", "int16", "int32", "int64")
_MAX_TRANSFER_ROWS = 65535  # DMA0_SIZE0 has 16 bits.


def list_gather_lowerings(x: View, indices: View, axis: int, batch_axes: int) -> list[Callable[[LayerBuilder], View]]:
    """Return the equivalent lowerings of a gather. Each result has the shape (batches, outer, indices, inner)."""
    shape = (
        math.prod(x.shape[:batch_axes]),
        math.prod(x.shape[batch_axes:axis]),
        x.shape[axis],
        math.prod(x.shape[axis + 1 :]),
    )
    batch_count, outer_count, row_count, inner_count = shape

    def lower_directly(builder: LayerBuilder) -> View:
        return _emit_gather(builder, builder.reshape_view(x, shape), indices)

    def lower_transposed(builder: LayerBuilder) -> View:
        """Move the outer axis into the rows, which makes them fewer and longer."""
        transposed = builder.reshape_view(x, shape).transpose((0, 2, 1, 3))
        table = builder.reshape_view(transposed, (batch_count, 1, row_count, outer_count * inner_count))
        rows = _emit_gather(builder, table, indices)
        split = builder.reshape_view(rows, (batch_count, rows.shape[2], outer_count, inner_count))
        return builder.emit_copy(split.transpose((0, 2, 1, 3)))

    return [lower_directly, lower_transposed] if outer_count > 1 else [lower_directly]


def _emit_gather(builder: LayerBuilder, x: View, indices: View) -> View:
    """Gather along axis 2 of `x`, which has the shape (batches, outer, rows, inner)."""
    batch_count, outer_count, row_count, inner_count = x.shape
    shape = batch_count, 1, indices.size // batch_count
    # The first row of each (batch, outer) pair in the flattened table.
    offsets = np.arange(0, x.size // inner_count, row_count, dtype=np.int32).reshape(batch_count, outer_count, 1)
    if indices.buffer.data is not None:
        values = np.clip(indices.to_array().astype(np.int64), 0, row_count - 1).astype(np.int32)
        rows = builder.make_constant(values.reshape(shape) + offsets)
    else:
        rows = _emit_clamp(builder, builder.reshape_view(indices, (indices.size,)), row_count - 1)
        if offsets.size > 1:
            rows = emit_binary(builder, Op.ADD, builder.reshape_view(rows, shape), builder.make_constant(offsets))
    rows = builder.reshape_view(rows, (1, rows.size, 1))
    table = builder.reshape_view(x, (1, x.size // inner_count, inner_count))
    out = builder.allocate_tensor((1, rows.size, inner_count), x.dtype)
    for start in range(0, rows.size, _MAX_TRANSFER_ROWS):
        part = slice(start, start + _MAX_TRANSFER_ROWS)
        builder.emit_layer(Op.GATHER, rows[:, part], out[:, part], ifm2=table)
    return builder.reshape_view(out, (batch_count, outer_count, shape[2], inner_count))


def _emit_clamp(builder: LayerBuilder, indices: View, max_index: int) -> View:
    """Emit the vector `indices` clamped to [0, `max_index`] as int32, so that no transfer reads outside its table."""
    if indices.dtype != "int64":
        widened = emit_widening_cast(builder, indices, "int32")
        return emit_binary(builder, Op.MIN, emit_binary(builder, Op.MAX, widened, 0), max_index)
    words = builder.reshape_view(indices, (indices.size, 1)).reinterpret("int32")
    low, high = builder.emit_copy(words[:, 0]), builder.emit_copy(words[:, 1])
    # A comparison gives -1 for true, so `narrowed` is negative for each index outside [0, 2**31).
    narrowed = emit_binary(builder, Op.OR, emit_binary(builder, Op.NE, high, 0), low)
    lower_bound = emit_binary(builder, Op.AND_NOT, max_index, emit_binary(builder, Op.GE, narrowed, 0))
    clamped = emit_binary(builder, Op.MIN, emit_binary(builder, Op.MAX, lower_bound, narrowed), max_index)
    return emit_binary(builder, Op.AND, emit_binary(builder, Op.GE, high, 0), clamped)
