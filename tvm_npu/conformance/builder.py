"""Builds small command streams with exactly the requested layouts and blocks, without the scheduler's search."""

import math
import zlib
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from relay_patterns.ir.tensor import Tensor
from tir_passes.block_config import (
    OperandPlacements,
    Placement,
    build_kernel_shape,
    select_mac_mode,
)
from tir_passes.cascader.constants import ConstantCache, pad_to_alignment
from tir_passes.cascader.dataflow import RowLayout
from tir_passes.cascader.lut_slots import assign_lut_slots
from tir_passes.cascader.plan import Plan, Storage, Stripe, Transfer
from tir_passes.hardware.accelerator import Op, Region, Shape
from tir_passes.hardware.kernel_shape import KernelShape
from tir_passes.hardware.system import System
from tir_passes.hardware.timing import AxisTiling, BlockCandidates
from tir_passes.ir.layers import CpuLayer, Layer, Network, Weights
from tir_passes.ir.records import Address
from tir_passes.ir.views import Array, Buffer, Role, View
from tir_passes.support.integer_math import ceil_div, round_up
from tir_passes.transform.assign_addresses import assign_addresses
from tir_passes.transform.buffers import CONSTANT_POOL, get_prim_funcs
from tir_passes.transform.emit_records import emit_records
from tir_passes.transform.merge_constants import merge_constants
from tvm_npu.codegen.encoder import get_encoder
from tvm_npu.runtime.program import NpuStep, Program, TensorAddress
from tvm_npu.simulator import Stream
from tvm_npu.simulator.precedent import check_precedent

_ALLOCATION_ALIGNMENT = 128  # The longest burst of the built-in memories.
SMALL_SHAPE = 5, 6, 20  # Not a multiple of any micro-block or of a brick.


@dataclass
class CaseBuilder:
    """One command stream. Before it runs, the firmware fills the arena with random bytes, which are its inputs."""

    system: System
    rng: np.random.Generator
    steps: list[Stripe | Transfer] = field(default_factory=list)
    storage: dict[Buffer, Storage] = field(default_factory=dict)
    sizes: dict[Region, int] = field(default_factory=lambda: {Region.ARENA: 0, Region.CACHE: 0})

    def allocate_bytes(self, byte_count: int, region: Region = Region.ARENA, offset: int = 0) -> Address:
        address = Address(region, round_up(self.sizes[region], _ALLOCATION_ALIGNMENT) + offset)
        self.sizes[region] = address.offset + byte_count
        return address

    def add_map(
        self,
        dtype: str = "int8",
        shape: tuple[int, ...] = SMALL_SHAPE,
        *,
        is_nhcwb16: bool = False,
        wrap_row: int = 0,
        offset: int = 0,
        region: Region = Region.ARENA,
    ) -> View:
        """Allocate a feature map. Rows from `wrap_row` on precede the others, as in a rolling buffer."""
        buffer, height = Buffer("map", shape, dtype), shape[0]
        layout = RowLayout(
            buffer, height, buffer.nbytes // height, True, (shape[2], np.dtype(dtype).itemsize), False, False
        )
        pitch = layout.get_row_pitch(is_nhcwb16)
        start = self.allocate_bytes(height * pitch, region, offset)
        upper_start = Address(region, start.offset + (height - wrap_row) * pitch)
        segments = ((0, upper_start), (wrap_row, start)) if wrap_row else ((0, start),)
        self.storage[buffer] = Storage(layout, is_nhcwb16, height, 0, segments)
        return buffer.as_view()

    def add_initialized_map(self, values: Array) -> View:
        """Allocate a feature map and transfer `values` to it, for an operand that cannot have any bit pattern."""
        view = self.add_map(values.dtype.name, values.shape)
        self.add_transfer(values.tobytes(), self.storage[view.buffer].address)
        return view

    def add_constant_map(self, dtype: str = "int8", shape: tuple[int, ...] = SMALL_SHAPE) -> View:
        return Buffer("constant", shape, dtype, Role.CONSTANT, self.generate_values(dtype, shape)).as_view()

    def generate_values(self, dtype: str, shape: tuple[int, ...]) -> Array:
        return self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, np.dtype(dtype), endpoint=True)

    def generate_weights(self, shape: tuple[int, ...], input_bits: int, output_bits: int, limit: int = 127) -> Weights:
        """Return OHWI weights within `limit`, with scales that spread the results over the output's range."""
        depth, deviation = shape[0], limit * 2.0**input_bits * np.sqrt(np.prod(shape[1:])) / 6
        multiplier_bits = 15 if input_bits > 8 else 31  # Wide accumulators may allow no more.
        shift = multiplier_bits + int(np.log2(deviation)) - min(output_bits, int(np.log2(deviation))) + 3
        return Weights(
            self.rng.integers(-limit, limit, shape, np.int16, endpoint=True),
            self.rng.integers(-int(deviation), int(deviation), depth),
            self.rng.integers(1 << multiplier_bits - 1, 1 << multiplier_bits, depth),
            np.full(depth, shift),
        )

    def add_transfer(self, data: bytes, target: Address) -> None:
        padded = pad_to_alignment(data)
        self.sizes[Region(target.region)] = max(self.sizes[Region(target.region)], target.offset + len(padded))
        self.steps.append(Transfer(padded, range(len(padded)), target))

    def add_layer(
        self,
        op: Op,
        ifm: View,
        ofm: View,
        *,
        min_block_axes: str = "",
        buffers_constants: bool = False,
        shares_weights: bool = False,
        **fields: Any,
    ) -> View:
        """Add one kernel, and return `ofm`. Its block is the largest that is minimal along `min_block_axes`."""
        architecture, layer = self.system.architecture, Layer("case", op, ifm, ofm, **fields)
        rows, channels = range(ofm.shape[0]), range(ofm.shape[2])
        placements = OperandPlacements(*map(self._get_placement, (ifm, layer.ifm2, ofm)))
        weight_region = Region.ARENA if buffers_constants else Region.CONSTANTS
        streams = ((weight_region, layer.weights.values.size),) if layer.weights else ()
        kernel = build_kernel_shape(architecture, layer, placements, rows, len(channels), streams)
        block = _select_block(self.system, kernel, min_block_axes)
        network = Network((layer, layer) if shares_weights else (), (), ())
        constants = ConstantCache(get_encoder(architecture), network).encode_layer(layer, channels, block.c)
        address = None
        if constants and buffers_constants:
            self.add_transfer(constants.data, address := self.allocate_bytes(len(constants.data)))
        self.steps.append(
            Stripe(layer, rows, channels, block, select_mac_mode(architecture, layer), constants, address)
        )
        return ofm

    def _get_placement(self, operand: View | int | None) -> Placement:
        storage = self.storage.get(operand.buffer) if isinstance(operand, View) else None
        return Placement(storage.address.region, storage.is_nhcwb16) if storage else Placement(Region.CONSTANTS)

    def list_steps(self) -> list[Stripe | Transfer]:
        """Return the steps with the transfers of their lookup tables."""
        assignments = assign_lut_slots(self.system.architecture, [x for x in self.steps if isinstance(x, Stripe)])
        steps: list[Stripe | Transfer] = []
        for step in self.steps:
            if isinstance(step, Stripe):
                slot, transfer, _ = next(assignments)
                steps += [*filter(None, [transfer]), step._replace(lut_slot=slot)]
            else:
                steps.append(step)
        return steps


def _select_block(system: System, kernel: KernelShape, min_axes: str) -> Shape:
    architecture, ifm, ofm = system.architecture, kernel.ifm.shape, kernel.ofm.shape
    [heights], widths, depths = architecture.enumerate_block_sizes(kernel, [ofm.h], True)
    rows, columns = (
        tuple(AxisTiling(size, ofm[axis], ifm[axis], kernel.pad_before[axis]) for size in sizes)
        for axis, sizes in enumerate((heights, widths))
    )
    fits = architecture.estimate_block_costs(system, kernel, BlockCandidates(rows, columns, depths)).fits
    indices = np.argwhere(np.broadcast_to(fits, (len(heights), len(widths), len(depths))))

    def get_block_rank(block: Shape) -> tuple[int, ...]:
        minimized = math.prod(size for axis, size in zip("hwc", block, strict=True) if axis in min_axes)
        return minimized, math.prod(map(ceil_div, ofm, block, strict=True)), -min(block.w, ofm.w), math.prod(block)

    return min((Shape(heights[h], widths[w], depths[c]) for h, w, c in indices.tolist()), key=get_block_rank)


class SuiteBuilder:
    def __init__(self, system: System) -> None:
        self.system, self.limits = system, system.architecture.limits
        self.cases: dict[str, CaseBuilder] = {}

    def add_case(self, label: str) -> CaseBuilder:
        name = label.replace("-", "_")
        assert name not in self.cases, f"there are two cases named {label}"
        self.cases[name] = CaseBuilder(self.system, np.random.default_rng(zlib.crc32(name.encode())))
        return self.cases[name]

    def build_program(self) -> Program:
        """Lower all cases as one plan, so that they share a constant pool. A CPU layer separates their streams."""
        cases, encoder = self.cases.values(), get_encoder(self.system.architecture)
        sizes = {region: max(case.sizes[region] for case in cases) for region in (Region.ARENA, Region.CACHE)}
        plan = Plan(
            variant=cast(Any, None),  # Only the search uses it.
            steps=tuple(step for case in cases for step in (*case.list_steps(), CpuLayer("separator", (), ()))),
            cascades=(),
            storage={buffer: storage for case in cases for buffer, storage in case.storage.items()},
            allocations=(),
            sizes=sizes,
            sram_bytes=0,
            cycles=0,
        )
        mod = assign_addresses(merge_constants(emit_records(plan)))
        functions = get_prim_funcs(mod)
        steps = tuple(
            NpuStep(name, functions[f"npu_{index}"], encoder.encode_command_stream(functions[f"npu_{index}"]))
            for index, name in enumerate(self.cases)
        )
        for step in steps:
            check_precedent(Stream(step.payload).commands)
        constants = mod.attrs[CONSTANT_POOL].numpy().tobytes()
        arena_bytes, cache_bytes = sizes[Region.ARENA], sizes[Region.CACHE]
        # The whole arena is the input of the first case, and the output of the last.
        before, after = (
            TensorAddress(Tensor(name, (arena_bytes,), "uint8"), Region.ARENA, 0) for name in ("before", "after")
        )
        return Program(self.system, steps, constants, (before,), (after,), (), arena_bytes, cache_bytes, 0)
