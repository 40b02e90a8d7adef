"""Converters for TFLite-Micro's custom operators that buffer samples between inferences.

Each becomes copies and sums on a state tensor, which the NPU can run. Where TFLite-Micro flags a frame as invalid and
does not write it, the frame is 0.
"""

import math

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.scalar import FORMULAS
from relay_patterns.ops.elementwise.arithmetic import Add, Minimum
from relay_patterns.ops.layout import Concatenate, Gather, Pad, Reshape, Slice, Tile
from relay_patterns.shapes import make_axis_index
from tir_passes.support.errors import Refusal
from tir_passes.support.integer_math import ceil_div
from tvm_npu.frontends.tflite.operation import TfliteOp, register_converter, register_float_converter

_MAX_COUNT = np.iinfo(np.int16).max  # Frame counters are int16, whose minimum every NPU can compute.


def _slice_axis(op: TfliteOp, x: Tensor, axis: int, start: int | None, stop: int | None) -> Tensor:
    return op.add_node(Slice.from_index(x.shape, make_axis_index(axis, slice(start, stop))), x)


def _to_rows(op: TfliteOp, x: Tensor) -> Tensor:
    return op.add_node(Reshape((math.prod(x.shape[:-1]), x.shape[-1])), x)


def _concatenate_history(op: TfliteOp, x: Tensor, length: int, is_first: Tensor | None = None) -> Tensor:
    """Return `x` after the previous `length` elements of its axis 1. Those are copies of `x` where `is_first`."""
    if not length:
        return x
    history = op.read_state("history", (x.shape[0], length, *x.shape[2:]), x.dtype, x.quantization)
    if is_first:
        history = op.add_node(FORMULAS["select"], is_first, op.add_node(Tile((1, length, 1)), x), history)
    joined = op.add_node(Concatenate(1), history, x)
    op.write_state("history", _slice_axis(op, joined, 1, -length, None))
    return joined


def _make_count(value: int | list[int]) -> Tensor:
    return make_constant(np.array(value, np.int16), "count")


@register_converter("SignalDelay")
def convert_delay(op: TfliteOp) -> Tensor:
    op.check_input_dtypes("int16")
    [x] = op.inputs
    joined = _concatenate_history(op, _to_rows(op, x), op.get_option("delay_length", 0))
    return op.add_node(Reshape(x.shape), _slice_axis(op, joined, 1, None, x.shape[-1]))


@register_converter("SignalFramer")
def convert_framer(op: TfliteOp) -> list[Tensor]:
    op.check_input_dtypes("int16")
    [x], step, prefills = op.inputs, op.get_option("frame_step", 1), op.get_option("prefill")
    size = op.get_option("frame_size", step if prefills else 1, step * _MAX_COUNT)
    frame_count, remainder = divmod(x.shape[-1], step)
    if remainder:
        raise Refusal(f"Its input has {x.shape[-1]} samples. Give it a multiple of frame_step={step}.")
    limits.check_shape(op.outputs[0].name, (frame_count, size))
    invalid_count = 0 if prefills else ceil_div(size, step) - 1
    samples = _concatenate_history(op, _to_rows(op, x), size - step if prefills else invalid_count * step)
    indices = np.add.outer(step * np.arange(frame_count), np.arange(size)).astype(np.int32)
    if frame_count == 1:
        frames = _slice_axis(op, samples, 1, None, size)
    else:
        frames = op.add_node(Gather(1), samples, make_constant(indices, "indices"))
    frames = op.add_node(Reshape((*x.shape[:-1], frame_count, size)), frames)
    if not invalid_count:
        return [frames, make_constant(np.True_)]
    count = op.read_state("frame_count", (1,), "int16")
    incremented = op.add_node(Add(), count, _make_count(min(frame_count, _MAX_COUNT)))
    op.write_state("frame_count", op.add_node(Minimum(), incremented, _make_count(invalid_count)))
    min_counts = _make_count([max(invalid_count - frame, 0) for frame in range(frame_count)])
    is_valid = op.add_node(Reshape((frame_count, 1)), op.add_node(FORMULAS["greater_equal"], count, min_counts))
    frames = op.add_node(FORMULAS["select"], is_valid, frames, make_constant(np.int16(0), "zero"))
    return [frames, op.add_node(Reshape(()), _slice_axis(op, is_valid, 0, None, 1))]


@register_converter("SignalStacker")
def convert_stacker(op: TfliteOp) -> list[Tensor]:
    """The first frame is repeated as its own left context. The output is valid every `step` frames after the right."""
    op.check_input_dtypes("int16")
    [x] = op.inputs
    left, right = (op.get_option(f"stacker_{side}_context", 0, _MAX_COUNT // 4) for side in ("left", "right"))
    step, channel_count = op.get_option("stacker_step", 1, left + right + 1), op.get_option("num_channels", 1, x.size)
    frame = op.add_node(Reshape((1, 1, channel_count)), _slice_axis(op, x, 0, None, channel_count))
    if not left + right:
        return [op.add_node(Reshape((channel_count,)), frame), make_constant(np.True_)]
    # The count of earlier frames rises to `right + step`, and then cycles through its last `step` values.
    count = op.read_state("frame_count", (1,), "int16")
    is_first, is_filled, is_last = (
        op.add_node(FORMULAS["equal"], count, _make_count(value)) for value in (0, right, right + step)
    )
    incremented = op.add_node(Add(), count, _make_count(1))
    op.write_state("frame_count", op.add_node(FORMULAS["select"], is_last, _make_count(right + 1), incremented))
    window = _concatenate_history(op, frame, left + right, is_first if left else None)
    stacked = op.add_node(Reshape((window.size,)), window)
    if not right and step == 1:
        return [stacked, make_constant(np.True_)]
    is_valid = op.add_node(FORMULAS["logical_or"], is_filled, is_last)
    stacked = op.add_node(FORMULAS["select"], is_valid, stacked, make_constant(np.int16(0), "zero"))
    return [stacked, op.add_node(Reshape(()), is_valid)]


@register_converter("SignalOverlapAdd")
@register_float_converter("SignalOverlapAdd")
def convert_overlap_add(op: TfliteOp) -> Tensor:
    """Add the frames at intervals of `step`, oldest first, since int16 sums saturate after each addition."""
    op.check_input_dtypes("int16", "float32")
    [x] = op.inputs
    *batch_shape, frame_count, size = x.shape
    row_count, step = math.prod(batch_shape), op.get_option("frame_step", 1, size)
    output_length, tail_length = frame_count * step, size - step
    frames = op.add_node(Reshape((row_count, frame_count, size)), x)

    def pad_last_axis(tensor: Tensor, before: int, length: int) -> Tensor:
        padding = (*[(0, 0)] * (len(tensor.shape) - 1), (before, length - before - tensor.shape[-1]))
        return op.add_node(Pad(padding), tensor) if any(padding[-1]) else tensor

    # Each term is a frame, or one block of `step` samples from every frame, whichever gives fewer additions.
    if frame_count <= ceil_div(size, step):
        terms = {step * i: _slice_axis(op, frames, 1, i, i + 1) for i in range(frame_count)}
    else:
        blocks = {start: _slice_axis(op, frames, 2, start, start + step) for start in reversed(range(0, size, step))}
        terms = {start: pad_last_axis(block, 0, step) for start, block in blocks.items()}
    total = op.read_state("tail", (row_count, tail_length), x.dtype) if tail_length else None
    total = total and pad_last_axis(total, 0, output_length + tail_length)
    for start, term in terms.items():
        samples = op.add_node(Reshape((row_count, term.size // row_count)), term)
        samples = _slice_axis(op, samples, 1, None, output_length + tail_length - start)
        samples = pad_last_axis(samples, start, output_length + tail_length)
        total = (
            op.add_node(Add() if x.dtype == "int16" else FORMULAS["float_add"], samples, total) if total else samples
        )
    assert total
    if tail_length:
        op.write_state("tail", _slice_axis(op, total, 1, output_length, None))
    return op.add_node(Reshape((*batch_shape, output_length)), _slice_axis(op, total, 1, None, output_length))


@register_converter("CIRCULAR_BUFFER")
def convert_circular_buffer(op: TfliteOp) -> Tensor:
    """A stride affects only the operators that follow, which is the job of `AbortEmulator`."""
    op.check_input_dtypes("int8")
    [x], [output] = op.inputs, op.outputs
    if x.shape != (1, 1, *output.shape[2:]) or len(output.shape) != 4:
        raise Refusal(f"Its input has the shape {list(x.shape)}. Give it one time step, of shape [1, 1, width, depth].")
    return _concatenate_history(op, op.add_node(Reshape(x.shape), x), output.shape[1] - 1)
