"""Runs elementwise layers as part of the kernel before them, on an NPU that can chain operations.

The feature map between them then takes neither memory nor bandwidth, and a convolution's MAC array hides their cycles.
"""

from dataclasses import replace

from tir_passes.block_config import estimate_layer_cycles
from tir_passes.hardware.accelerator import ELEMENTWISE, WEIGHTED, Op
from tir_passes.hardware.system import System
from tir_passes.ir.layers import ChainedOp, CpuLayer, Layer, Network, Scale
from tir_passes.ir.views import Role, View
from tir_passes.rewrites.mutator import BufferUses, can_defer
from tir_passes.rewrites.orientation import reshape_views

_FIRST_OPERATIONS = WEIGHTED | ELEMENTWISE | {Op.MAX_POOL, Op.AVERAGE_POOL, Op.REDUCE_SUM}


def chain_layers(network: Network, system: System) -> Network:
    """Merge each elementwise layer into the layer just before it, where that is possible and faster."""
    max_length = system.architecture.limits.max_chain_length
    if max_length == 1:
        return network
    uses = BufferUses(network)
    layers: list[Layer | CpuLayer] = []
    for layer in network.layers:
        producer = layers[-1] if layers else None
        if isinstance(producer, Layer) and isinstance(layer, Layer) and len(producer.chain) + 1 < max_length:
            buffer = producer.ofm.buffer
            is_private = (
                buffer.role == Role.TEMPORARY and len(uses.writers[buffer]) == 1 and uses.readers[buffer] == [layer]
            )
            chain = is_private and _try_chain(producer, layer)
            if chain and estimate_layer_cycles(system, chain) < sum(
                estimate_layer_cycles(system, part) for part in (producer, layer)
            ):
                layers[-1] = chain
                continue
        layers.append(layer)
    return replace(network, layers=tuple(layers))


def _try_chain(producer: Layer, layer: Layer) -> Layer | None:
    """Return one layer that does the work of both, or None if no kernel can."""
    if not _can_start_chain(producer) or not (consumer := _match_shape(layer, producer.ofm)):
        return None
    is_first = consumer.ifm == producer.ofm
    operand = consumer.ifm2 if is_first else consumer.ifm
    if not (is_first or consumer.ifm2 == producer.ofm) or not _can_join_chain(producer, consumer, operand):
        return None
    zero_points = consumer.ifm_zero_point, consumer.ifm2_zero_point
    member = ChainedOp(
        dtype=producer.ofm.dtype,
        produced_zero_point=producer.ofm_zero_point,
        ifm_zero_point=zero_points[not is_first],
        op=consumer.op,
        reads_ifm2=isinstance(operand, View),
        scalar=None if isinstance(operand, View) else operand,
        ifm2_zero_point=zero_points[is_first],
        reversed=consumer.reversed == is_first,
        scale=consumer.scale or Scale(),
        operand_scales=consumer.operand_scales,
        rounding=consumer.rounding,
        clamp=consumer.clamp,
        applies_lut=consumer.lut is not None,
        source=consumer.source,
    )
    return replace(
        producer,
        ofm=consumer.ofm,
        ofm_zero_point=consumer.ofm_zero_point,
        # Dataflow tells the IFM, which is read through the window, from an equal operand by identity.
        ifm2=replace(operand) if isinstance(operand, View) else producer.ifm2,
        lut=consumer.lut if member.applies_lut else producer.lut,
        chain=(*producer.chain, member),
    )


def _can_start_chain(layer: Layer) -> bool:
    is_plain = layer.op in _FIRST_OPERATIONS and not layer.window.upscale and not layer.builtin_activation
    return is_plain and can_defer(layer)


def _match_shape(layer: Layer, produced: View) -> Layer | None:
    """Return the elementwise `layer` with the shape of `produced`, which all members of a chain must have."""
    if layer.op not in ELEMENTWISE or layer.ofm.size != produced.size:
        return None
    if layer.ofm.shape == produced.shape:
        return layer
    if any(view.size not in (1, produced.size) for view in layer.inputs):
        return None
    height, width, depth = produced.shape
    return reshape_views(layer, lambda view: (height, width, depth) if view.size > 1 else (1, 1, 1))


def _can_join_chain(producer: Layer, consumer: Layer, operand: View | int | None) -> bool:
    """A layer has one LUT, one second input and one block of constants, and a chain stores its result untransposed."""
    if consumer.builtin_activation or (consumer.lut is not None and producer.lut is not None):
        return False
    if consumer.ofm.shape[2] > 1 and consumer.ofm.strides[2] != 1:
        return False
    if consumer.ofm.buffer in (view.buffer for view in (*producer.inputs, *consumer.inputs)):
        return False
    if not isinstance(operand, View):
        return True
    has_constants = producer.weights or producer.ifm.buffer.role == Role.CONSTANT
    is_second_constant = has_constants and operand.buffer.role == Role.CONSTANT
    return producer.ifm2 is None and operand.buffer is not producer.ofm.buffer and not is_second_constant
