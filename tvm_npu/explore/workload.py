"""The multiply-accumulate operations (MACs) and the memory traffic of a layer."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from relay_patterns.ir.graph import Node
from tir_passes.hardware.accelerator import Op, Region
from tir_passes.hardware.system import System
from tir_passes.support.integer_math import ceil_div
from tvm_npu.simulator.commands import Dma, Kernel

MEMORY_LABELS = {"sram": "SRAM", "flash": "Flash", "dram": "DRAM"}


def count_operator_macs(node: Node) -> int:
    """Return the MACs in the definition of a convolution or a matrix product, and 0 for any other operator."""
    name, result = node.op.name, node.outputs[0]
    if name.endswith("transpose_conv2d"):
        x, weights = node.inputs[:2]
        return x.size * weights.size // x.shape[-1]
    if name.endswith("conv2d"):
        return result.size * math.prod(node.inputs[1].shape[1:])
    return result.size * node.inputs[0].shape[-1] if name.endswith("dense") else 0


def count_executed_macs(action: Kernel | Dma) -> int:
    """Return the MACs that the NPU executes, including those with inserted zero weights."""
    if isinstance(action, Dma) or action.shape.op not in (Op.CONV, Op.DEPTHWISE, Op.MATMUL):
        return 0
    shape = action.shape
    return math.prod(shape.ofm.shape) * math.prod(shape.taps) * (1 if shape.op == Op.DEPTHWISE else shape.ifm.shape.c)


def count_moved_bytes(actions: Iterable[Kernel | Dma], system: System) -> dict[str, int]:
    """Return the bytes that `actions` read and write in each memory, under the keys of `MEMORY_LABELS`."""
    totals = Counter[str]()
    for region, byte_count, _ in (access for action in actions for access in list_accesses(action)):
        if region != Region.SHRAM:
            name = system.get_memory(region).name.lower()
            totals[name if name in MEMORY_LABELS else "sram" if system.has_constants_in_sram else "flash"] += byte_count
    return {key: totals[key] for key in MEMORY_LABELS}


def list_accesses(action: Kernel | Dma) -> Iterator[tuple[int, int, str]]:
    """Yield (region, bytes, kind). A feature map counts once, and weights once for each spatial block of the OFM."""
    if isinstance(action, Dma):
        content = "weight" if action.source.span.region == Region.CONSTANTS else "feature_map"
        yield action.source.span.region, action.byte_count, f"{content}_read"
        yield action.target.span.region, action.byte_count, f"{content}_write"
        return
    for feature_maps, kind in ((action.inputs, "feature_map_read"), ((action.ofm,), "feature_map_write")):
        yield from ((area.span.region, area.size, kind) for feature_map in feature_maps for area in feature_map.ranges)
    block_count = math.prod(ceil_div(action.shape.ofm.shape[axis], action.shape.block[axis]) for axis in (0, 1))
    yield from ((area.span.region, block_count * area.size, "weight_read") for area in action.weights + action.scales)
