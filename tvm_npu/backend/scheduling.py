"""Schedules a partitioned model, and turns its candidate plans into programs."""

import functools
from collections.abc import Callable, Hashable

import numpy as np
import tvm

from relay_patterns.ir.tensor import Tensor
from relay_patterns.legalize import lower_graph
from relay_patterns.partition import Partition
from tir_passes.cascader.input_bands import INVOCATION_CYCLES
from tir_passes.cascader.objective import Objective
from tir_passes.cascader.pareto import ParetoFront
from tir_passes.cascader.plan import Plan
from tir_passes.cascader.spare_sram import SpareSramPlanner
from tir_passes.hardware.accelerator import Region
from tir_passes.hardware.system import System
from tir_passes.ir.input_layer import InputLayer
from tir_passes.ir.layers import CpuLayer
from tir_passes.ir.views import View
from tir_passes.transform.assign_addresses import assign_addresses
from tir_passes.transform.buffers import CONSTANT_POOL, get_prim_funcs
from tir_passes.transform.emit_records import CommandGroup, emit_records, group_commands
from tir_passes.transform.merge_constants import merge_constants
from tvm_npu.backend.input_steps import link_input_step, link_streamed_input
from tvm_npu.backend.memory_options import MemoryOptions
from tvm_npu.codegen.encoder import get_encoder
from tvm_npu.runtime.program import CpuStep, InputStep, NpuStep, Program, TensorAddress
from tvm_npu.simulator.performance import estimate_performance

type ModuleTransform = Callable[[tvm.IRModule], tvm.IRModule]

_COMMAND_STREAMS = "command_streams"  # The module attribute that maps each PrimFunc's name to its driver payload.


class ModelScheduler:
    """The Pareto front of one model on one system.

    Budgets are checked on encoded streams, so candidates go through `transforms` before the pipeline does. Those are
    memoized, which leaves no work for the pipeline to repeat on the selected plan.
    """

    def __init__(self, partition: Partition, system: System, memory: MemoryOptions) -> None:
        self.partition, self.system, self._memory = partition, system, memory
        self.legalized = memory.apply_to_inputs(
            partition.graph, lower_graph(partition, system.architecture, system.tensor_alignment)
        )
        self._encoder = get_encoder(system.architecture)
        self.transforms: dict[str, ModuleTransform] = {
            "MergeConstants": _memoize_transform(merge_constants),
            "AssignAddresses": _memoize_transform(assign_addresses),
            "EncodeCommandStream": _memoize_transform(self._encode_command_streams),
        }
        self.emit_records = functools.cache(emit_records)
        self.build_program = functools.cache(self._build_program)
        self.estimate_stream = functools.cache(lambda payload: estimate_performance(payload, system))
        self.front = ParetoFront(self.legalized.network, system, self._encoder, self)

    def select_plan(self, objective: Objective) -> Plan:
        planner = SpareSramPlanner(self.front, self.measure_cycles, self.count_sram_bytes)
        select = planner.select_resident_plan if self._memory.resident_weights else self.front.select_plan
        plan = planner.add_second_band(select(objective), objective)
        # The planner of spare SRAM does not count flash, so its plan may exceed the budget that the front's meets.
        if objective.flash_budget is not None and self.count_flash_bytes(plan) > objective.flash_budget:
            return self.front.select_plan(objective)
        return plan

    def estimate_cycles(self, program: Program) -> int:
        stream_cycles = sum(self.estimate_stream(step.payload).cycles for step in program.npu_steps)
        return stream_cycles + INVOCATION_CYCLES * program.extra_invocation_count

    def link_program(self, plan: Plan, mod: tvm.IRModule) -> Program:
        """Combine the encoded streams of `mod` with the CPU steps and tensor addresses of `plan`."""
        graph, network, functions = self.partition.graph, self.legalized.network, get_prim_funcs(mod)
        steps = tuple(
            NpuStep(step.name, functions[step.name], mod.attrs[_COMMAND_STREAMS][step.name].numpy().tobytes())
            if isinstance(step, CommandGroup)
            else self._link_cpu_step(plan, step)
            for step in group_commands(plan)
        )
        streamed_input = link_streamed_input(plan, graph, self.legalized) if self._memory.streamed_input else None
        inputs, outputs, states = (
            tuple(_get_address(plan, x, buffer.as_view()) for x, buffer in zip(tensors, buffers, strict=True))
            for tensors, buffers in (
                (() if streamed_input else graph.inputs, network.inputs),
                (graph.outputs, network.outputs),
                ([state.current for state in graph.states], network.states),
            )
        )
        return Program(
            self.system,
            steps,
            mod.attrs[CONSTANT_POOL].numpy().tobytes(),
            (streamed_input.address,) if streamed_input else inputs,
            outputs,
            tuple(zip(states, (state.initial for state in graph.states), strict=True)),
            plan.sizes[Region.ARENA],
            plan.sizes[Region.CACHE],
            plan.sizes[Region.STATE],
            plan.resident_weights,
            streamed_input,
        )

    def _link_cpu_step(self, plan: Plan, layer: CpuLayer) -> CpuStep | InputStep:
        if isinstance(layer, InputLayer):
            return link_input_step(plan, layer)
        node, arguments = self.legalized.nodes[layer], iter(layer.inputs)
        inputs = tuple(x if x.data is not None else _get_address(plan, x, next(arguments)) for x in node.inputs)
        output_count = len(node.outputs)
        scratch = [Tensor(f"{node.name} scratch", view.shape, view.dtype) for view in layer.outputs[output_count:]]
        addresses = tuple(
            _get_address(plan, x, view) for x, view in zip([*node.outputs, *scratch], layer.outputs, strict=True)
        )
        return CpuStep(node, inputs, addresses[:output_count], addresses[output_count:])

    def _encode_command_streams(self, mod: tvm.IRModule) -> tvm.IRModule:
        payloads = {
            name: tvm.runtime.tensor(np.frombuffer(self._encoder.encode_command_stream(function), np.uint8))
            for name, function in get_prim_funcs(mod).items()
        }
        return mod.with_attr(_COMMAND_STREAMS, payloads)

    def _build_program(self, plan: Plan) -> Program:
        mod = self.emit_records(plan)
        for transform in self.transforms.values():
            mod = transform(mod)
        return self.link_program(plan, mod)

    def measure_cycles(self, plan: Plan) -> int:
        return self.estimate_cycles(self.build_program(plan))

    def count_flash_bytes(self, plan: Plan) -> int:
        return self.build_program(plan).flash_bytes

    def count_sram_bytes(self, plan: Plan) -> int:
        return self.build_program(plan).sram_bytes if self.system.has_constants_in_sram else plan.sram_bytes


def _get_address(plan: Plan, tensor: Tensor, view: View) -> TensorAddress:
    region, offset = plan.storage[view.buffer].address
    return TensorAddress(tensor, Region(region), offset + view.offset * view.itemsize)


def _memoize_transform(transform: ModuleTransform) -> ModuleTransform:
    """Modules are mutable, so the key is their immutable parts and each caller gets a shallow copy."""
    results: dict[Hashable, tvm.IRModule] = {}

    def run_transform(mod: tvm.IRModule) -> tvm.IRModule:
        if (key := (mod.attrs.__chandle__(), frozenset(mod.functions.values()))) not in results:
            results[key] = transform(mod)
            retained.append(mod.attrs)
        return results[key].clone()

    retained: list[object] = []  # Keeps the address in each key from being reused.
    return run_transform
