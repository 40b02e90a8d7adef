"""Compares equivalent layers, including the layout that their views force on the layers next to them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from tir_passes.block_config import OperandPlacements, Placement, estimate_layer_cycles
from tir_passes.hardware.accelerator import BRICK_DEPTH
from tir_passes.hardware.system import System
from tir_passes.ir.layers import CpuLayer, Layer, Network
from tir_passes.ir.views import Buffer, Role, View

_WEIGHT_FETCH_FACTOR = 0.25  # The fraction of the time to fetch weights that prefetching does not hide.


class RewriteCosts:
    """Tracks the users of each buffer while a rewrite replaces layers one by one."""

    def __init__(self, network: Network, system: System) -> None:
        self._system = system
        self._users: dict[Buffer, dict[Layer, None]] = defaultdict(dict)
        self._brick_depths: dict[Buffer, Counter[int]] = defaultdict(Counter)  # Of each view. See `_get_brick_depth`.
        self._count_uses(network.layers, 1)

    def select_fastest(
        self, layers: Sequence[Layer], equivalents: Iterable[Sequence[Layer]], max_ratio: float = 1.0
    ) -> Sequence[Layer]:
        """Replace `layers` by the fastest equivalent, if that takes under `max_ratio` of their cycles."""
        best = layers
        if equivalents := list(equivalents):
            min_cycles = max_ratio * self.estimate_cycles(layers)
            for equivalent in equivalents:
                if (cycles := self._estimate_replacement(layers, equivalent)) < min_cycles:
                    best, min_cycles = equivalent, cycles
            self._replace_layers(layers, best)
        return best

    def _estimate_replacement(self, layers: Sequence[Layer], equivalent: Sequence[Layer]) -> float:
        """Return the cycles of `equivalent`, plus those that it adds to other layers."""
        layouts = {v.buffer: self._is_nhcwb16(v) for layer in layers for v in (*layer.inputs, layer.ofm)}
        self._replace_layers(layers, equivalent)
        changed = (
            buffer for buffer, was_nhcwb16 in layouts.items() if self._is_nhcwb16(buffer.as_view()) != was_nhcwb16
        )
        neighbours = list({user: None for buffer in changed for user in self._users[buffer] if user not in equivalent})
        cycles = self.estimate_cycles([*equivalent, *neighbours])
        self._replace_layers(equivalent, layers)
        return cycles - self.estimate_cycles(neighbours)

    def _replace_layers(self, old: Sequence[Layer], new: Sequence[Layer]) -> None:
        self._count_uses(old, -1)
        self._count_uses(new, 1)

    def _count_uses(self, layers: Iterable[Layer | CpuLayer], increment: int) -> None:
        for layer in layers:
            for view in (*layer.inputs, *layer.outputs):
                if isinstance(layer, CpuLayer):
                    self._brick_depths[view.buffer][0] += increment
                    continue
                if view.shape[1] > 1:
                    self._brick_depths[view.buffer][_get_brick_depth(view)] += increment
                if increment > 0:
                    self._users[view.buffer][layer] = None
                else:
                    self._users[view.buffer].pop(layer, None)

    def _is_nhcwb16(self, view: View | int | None) -> bool:
        """Predict the layout: NHCWB16 if all views allow it and fill a brick."""
        if not isinstance(view, View) or view.buffer.role != Role.TEMPORARY:
            return False
        depths = list(+self._brick_depths[view.buffer])
        return len(depths) == 1 and depths[0] >= BRICK_DEPTH

    def estimate_cycles(self, layers: Iterable[Layer]) -> float:
        system, cycles = self._system, 0.0
        for layer in layers:
            views = layer.ifm, layer.ifm2, layer.ofm
            placements = OperandPlacements(*(Placement(system.sram_region, self._is_nhcwb16(view)) for view in views))
            cycles += estimate_layer_cycles(system, layer, placements)
            if layer.weights:
                cycles += _WEIGHT_FETCH_FACTOR * layer.weights.values.size / system.constants.bytes_per_cycle
        return cycles


def _get_brick_depth(view: View) -> int:
    """Return the depth of an NHCWB16 buffer in which `view` is addressable, or 0."""
    depth = view.strides[1]
    start = view.offset % max(depth, 1)
    end = start + view.shape[2]
    return depth if start % BRICK_DEPTH == 0 and (end == depth or (end < depth and end % BRICK_DEPTH == 0)) else 0
