"""Counts the work and memory traffic of command streams, under the names of Vela's summary columns."""

import functools
import math
from collections import Counter

from tir_passes.hardware.accelerator import Region
from tir_passes.hardware.kernel_shape import KernelShape
from tir_passes.hardware.system import System
from tir_passes.hardware.timing import get_single_candidate
from tvm_npu.explore.workload import count_executed_macs, list_accesses
from tvm_npu.simulator.commands import Dma, list_operations
from tvm_npu.simulator.decoder import decode_payload

COLUMN_PREFIXES = {"Sram": "sram", "Dram": "dram", "OnChipFlash": "on_chip_flash", "OffChipFlash": "off_chip_flash"}


def count_operations(payload: bytes, system: System) -> list[Counter[str]]:
    """Return the counts of each kernel and transfer in `payload`."""
    estimate_cycles = functools.cache(functools.partial(_estimate_kernel_cycles, system))
    operations = []
    for _, action in list_operations(decode_payload(payload)[1]):
        counts = Counter(() if isinstance(action, Dma) else estimate_cycles(action.shape))
        counts["nn_macs"] = count_executed_macs(action)
        for region, byte_count, kind in list_accesses(action):
            if region != Region.SHRAM:
                prefix = COLUMN_PREFIXES[(memory := system.get_memory(region)).name]
                counts[f"{prefix}_{kind}_bytes"] += byte_count
                if isinstance(action, Dma):
                    counts[f"cycles_{prefix}_access"] += math.ceil(byte_count / memory.bytes_per_cycle)
        operations.append(counts)
    return operations


def _estimate_kernel_cycles(system: System, kernel: KernelShape) -> dict[str, int]:
    costs = system.architecture.estimate_block_costs(system, kernel, get_single_candidate(kernel))
    cycles = {f"cycles_{COLUMN_PREFIXES[name]}_access": value for name, value in costs.port_cycles.items()}
    return {key: round(value.item()) for key, value in (cycles | {"cycles_npu": costs.compute_cycles}).items()}
