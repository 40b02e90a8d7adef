"""Analyzes a precompiled model, such as Vela's: a .tflite with `ethos-u` operators, or a raw .npz."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tir_passes.hardware.system import System
from tvm_npu.backend.options import parse_options
from tvm_npu.explore import text
from tvm_npu.explore.explanation import Explanation, Summary
from tvm_npu.explore.layer_view import EstimatedStream, LayerView, StreamStep
from tvm_npu.explore.views import Table
from tvm_npu.precompiled import check_options, find_precompiled_model
from tvm_npu.precompiled.model import PrecompiledModel
from tvm_npu.simulator import estimate_performance
from tvm_npu.simulator.commands import Kernel


def explain_compiled(path: Path, **options: Any) -> CompiledExplanation | None:
    """Return the explanation of the precompiled model at `path`, or None if it is not compiled."""
    if not (compiled := find_precompiled_model(path)):
        return None
    check_options(path, options)
    return CompiledExplanation(compiled, path.name, parse_options(compiled.accelerator_name, **options).system)


class CompiledExplanation(Explanation):
    """Explains precompiled streams, which record their accelerator but not the memories or layer names."""

    def __init__(self, compiled: PrecompiledModel, title: str, system: System) -> None:
        self.title, self._cpu_ops = title, compiled.cpu_ops
        self.streams = [
            EstimatedStream(f"npu_{number}", payload, system, estimate_performance(payload, system))
            for number, payload in enumerate(compiled.payloads)
        ]
        # If the arena is in SRAM, Vela aliases the cache to it.
        sram = compiled.cache_bytes if system.has_cache else max(compiled.arena_bytes, compiled.cache_bytes)
        sram += compiled.flash_bytes if system.has_constants_in_sram else 0
        report = {
            "accelerator": system.architecture.name,
            "system_config": system.system_config,
            "memory_mode": system.memory_mode,
            "optimise": None,
            "sram_budget": None,
            "cycle_budget": None,
            "sram_bytes": sram,
            "dram_bytes": compiled.arena_bytes if system.has_cache else 0,
            "flash_bytes": compiled.flash_bytes,
            "cycles": sum(stream.estimate.cycles for stream in self.streams),
            "clock_hz": system.clock_hz,
            "npu_regions": len(self.streams),
            "npu_ops": len(self.layers),
            "cpu_ops": compiled.cpu_ops,
        }
        note = (
            "This model is already compiled, so each kernel counts as a layer. The file does not record its memories: "
            "give the --config, --system-config and --memory-mode that it was compiled with."
        )
        self.summary = Summary(title, note, report)

    @functools.cached_property
    def fallbacks(self) -> Table:
        note = "The file does not say why. Explain the model that it was made from to see what tvm-npu offloads."
        return Table("Operators on the CPU", note, self._cpu_ops, {"name": "Layer", "op": "Operator"})

    @functools.cached_property
    def layers(self) -> Sequence[LayerView]:
        """One layer per kernel, including the transfers that precede it."""
        layers: list[LayerView] = []
        for stream in self.streams:
            steps: list[StreamStep] = []
            for position, number in enumerate(stream.command_indices):
                steps.append(StreamStep(stream, position))
                action = stream.actions[position]
                if isinstance(action, Kernel) or number == stream.command_indices[-1]:
                    name = f"{stream.name}:{number}"
                    if isinstance(action, Kernel):
                        name += f" {text.format_shape(action.ifm.shape)} → {text.format_shape(action.ofm.shape)}"
                    layers.append(LayerView(len(layers) + 1, name, action.name, (), steps))
                    steps = []
        return layers

    @property
    def tables(self) -> Sequence[Table]:
        return [self.summary, *([self.fallbacks] if self.fallbacks else []), self.cycles]
