"""Fuses layers that only clamp, apply a LUT or shift a zero point into adjacent layers."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from relay_patterns.emit.copies import CHANNEL_GROUP
from relay_patterns.ir.fixed_point import apply_scale, enumerate_dtype_values, get_dtype_range
from relay_patterns.legalize.rewriter import StepRewriter
from tir_passes.hardware.accelerator import WEIGHTED, Op
from tir_passes.hardware.architecture import Architecture
from tir_passes.ir.layers import Layer, Window
from tir_passes.ir.views import Array

_RESCALING_OPS = WEIGHTED | {Op.ADD, Op.SUB, Op.MUL, Op.SHR}  # These accept any output type and zero point.


def fuse_activations(rewriter: StepRewriter, architecture: Architecture) -> None:
    for index in list(rewriter.steps):
        layer = rewriter.steps[index]
        if isinstance(layer, Layer) and _is_activation(layer) and not _fuse_into_consumers(rewriter, index, layer):
            _fuse_into_producers(rewriter, index, layer, architecture)


def _is_activation(layer: Layer) -> bool:
    if layer.window != Window() or layer.ifm.shape != layer.ofm.shape:
        return False
    if layer.op == Op.AVERAGE_POOL:
        return layer.scale is not None and layer.ifm.itemsize == layer.ofm.itemsize == 1
    preserves_values = (
        layer.op == Op.MAX_POOL and layer.ifm.dtype == layer.ofm.dtype and layer.ifm_zero_point == layer.ofm_zero_point
    )
    return preserves_values and (layer.lut is not None or layer.clamp is not None)


def _tabulate_activation(activation: Layer) -> Array:
    """Return the result of `activation` for each 8-bit input, in ascending order."""
    values, limits = (
        enumerate_dtype_values(activation.ifm.dtype).astype(np.int64),
        get_dtype_range(activation.ofm.dtype),
    )
    if activation.op == Op.AVERAGE_POOL and activation.scale:
        values = (
            apply_scale(values - activation.ifm_zero_point, *activation.scale, activation.rounding)
            + activation.ofm_zero_point
        )
    values = values.clip(*activation.clamp or limits)
    return values if activation.lut is None else activation.lut.view(activation.ofm.dtype)[values - limits[0]]


def _get_constant_offset(activation: Layer) -> int | None:
    """Return the constant that `activation` adds, as from uint8 to int8, or None if it does more."""
    if activation.ifm.itemsize > 1:
        return None
    offsets = _tabulate_activation(activation).astype(np.int64) - enumerate_dtype_values(activation.ifm.dtype)
    return int(offsets[0]) if np.all(offsets == offsets[0]) else None


def _fuse_into_consumers(rewriter: StepRewriter, index: int, activation: Layer) -> bool:
    """Fold a constant offset into the input zero points of the convolutions that read `activation`."""
    offset, readers = _get_constant_offset(activation), sorted(rewriter.readers[activation.ofm.buffer])
    layers = [rewriter.steps[step_index] for step_index in readers]
    if offset is None or not all(
        isinstance(layer, Layer) and layer.op in WEIGHTED and layer.ifm.dtype == activation.ofm.dtype
        for layer in layers
    ):
        return False
    if not rewriter.relocate_buffer(index, activation.ofm, activation.ifm, preserves_values=False):
        return False
    for step_index in readers:
        reader = rewriter.steps[step_index]
        assert isinstance(reader, Layer)
        ifm = reader.ifm.reinterpret(activation.ifm.dtype)
        rewriter.set_step(step_index, replace(reader, ifm=ifm, ifm_zero_point=reader.ifm_zero_point - offset))
    return True


def _fuse_into_producers(rewriter: StepRewriter, index: int, activation: Layer, architecture: Architecture) -> None:
    if rewriter.readers[activation.ifm.buffer] != {index}:
        return
    stages = {}
    for step_index in rewriter.writers[activation.ifm.buffer]:
        producer = rewriter.steps[step_index]
        if not isinstance(producer, Layer) or not (stage := _fuse_output_stage(producer, activation, architecture)):
            return
        stages[step_index] = stage
    if rewriter.relocate_buffer(index, activation.ifm, activation.ofm, preserves_values=False):
        for step_index, (dtype, fields) in stages.items():
            producer = rewriter.steps[step_index]
            assert isinstance(producer, Layer)
            rewriter.set_step(step_index, replace(producer, ofm=producer.ofm.reinterpret(dtype), **fields))


def _fuse_output_stage(
    producer: Layer, activation: Layer, architecture: Architecture
) -> tuple[str, dict[str, Any]] | None:
    """Return the output type and `Layer` fields with which `producer` also computes `activation`."""
    dtype = producer.ofm.dtype
    if producer.op == Op.GATHER or producer.builtin_activation or producer.ofm.itemsize != activation.ifm.itemsize:
        return None
    if producer.lut is None and dtype == activation.ifm.dtype:
        limits = np.array(producer.clamp or get_dtype_range(dtype))
        if activation.op == Op.MAX_POOL:
            clamp = tuple(limits.clip(*activation.clamp or get_dtype_range(dtype)).tolist())
            return dtype, {"clamp": clamp, "lut": activation.lut}
        if producer.op in _RESCALING_OPS and (offset := _get_constant_offset(activation)) is not None:
            clamp = tuple((limits + offset).tolist())
            return activation.ofm.dtype, {"clamp": clamp, "ofm_zero_point": producer.ofm_zero_point + offset}
    if producer.ofm.itemsize > 1:
        return None
    if producer.lut is None and activation.lut is None and not _is_lut_fusion_profitable(producer, architecture):
        return None
    producer_values = enumerate_dtype_values(dtype) if producer.lut is None else producer.lut
    index = producer_values.astype(activation.ifm.dtype).astype(np.int64) - get_dtype_range(activation.ifm.dtype)[0]
    return dtype, {"lut": _tabulate_activation(activation)[index].astype(dtype)}


def _is_lut_fusion_profitable(producer: Layer, architecture: Architecture) -> bool:
    """Return whether a LUT in `producer` is no slower than a separate rescaling layer."""
    rates = architecture.throughput.output_rates
    cycles = rates.add if producer.op in (Op.ADD, Op.SUB) else rates.max_pool
    if producer.weights:
        depth = producer.weights.values.shape[3] if producer.op == Op.CONV else CHANNEL_GROUP
        cycles = max(rates.default, math.prod(producer.window.size) * depth / architecture.throughput.macs_per_cycle)
    return cycles + rates.default >= rates.lut
