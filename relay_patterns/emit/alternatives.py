"""Chooses between exact lowerings of an operator with the cost model."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

from relay_patterns.emit.builder import LayerBuilder, Step
from relay_patterns.emit.window_axis import LAYER_OVERHEAD_CYCLES
from tir_passes.block_config import estimate_layer_cycles
from tir_passes.hardware.system import System, load_system
from tir_passes.ir.layers import Layer
from tir_passes.rewrites.extents import split_oversized_layer
from tir_passes.support.errors import Refusal

_load_default_system = functools.cache(load_system)


def emit_fastest[T](builder: LayerBuilder, lowerings: Sequence[Callable[..., T]], *args: object) -> T:
    """Return `lowering(builder, *args)` for the lowering with the fewest estimated cycles, with all tensors in SRAM."""
    if len(lowerings) == 1:
        return lowerings[0](builder, *args)
    system = _load_default_system(builder.architecture.name)
    best, best_cycles = lowerings[0], math.inf
    for lowering in lowerings:
        trial = LayerBuilder(builder.architecture)
        with contextlib.suppress(Refusal):  # It exceeds a limit on layers or bytes.
            lowering(trial, *args)
            cycles: float = LAYER_OVERHEAD_CYCLES * len(trial.layers)
            if cycles < best_cycles:
                cycles += sum(_estimate_step_cycles(system, step) for step in trial.layers)
            if cycles < best_cycles:
                best, best_cycles = lowering, cycles
    return best(builder, *args)


def _estimate_step_cycles(system: System, step: Step) -> float:
    if isinstance(step, Layer):
        return sum(estimate_layer_cycles(system, part) for part in split_oversized_layer(step))
    # A pending copy has no kernels yet. Assume that it runs at the rate of the output stage.
    return step.outputs[0].size * system.architecture.throughput.output_rates.default
