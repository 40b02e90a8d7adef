"""The LowerToVM pass: turns a program into a Relax function that runs its command streams on the simulator.

One tensor holds all regions but the constants, with the device's layout. Packed calls thread it through the steps.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relax

from relay_patterns.dialect.foreign import ExternalCall, to_relax_type
from relay_patterns.dialect.writer import FunctionWriter, finish_module, make_initial_state, write_function
from relay_patterns.ir.graph import make_constant
from relay_patterns.partition import Partition
from relay_patterns.transform import create_pass
from tir_passes.hardware.accelerator import Region
from tir_passes.support.errors import Refusal
from tvm_npu.backend.compilation import Compilation
from tvm_npu.backend.options import CompileOptions
from tvm_npu.backend.pipeline import Pipeline
from tvm_npu.backend.stored_build import PROGRAM_FUNCTION, encode_build
from tvm_npu.runtime import packed_funcs
from tvm_npu.runtime.program import CpuStep, InputCopy, Program, TensorAddress


def compile_for_vm(mod: tvm.IRModule, options: CompileOptions) -> tvm.IRModule:
    """Run the pipeline on each entry function of `mod`, and return a module for TVM's default pipeline."""
    entries = [
        variable.name_hint
        for variable, function in mod.functions.items()
        if isinstance(function, relax.Function)
        and "global_symbol" in function.attrs
        and "Codegen" not in function.attrs
    ]
    builder, partitions = relax.BlockBuilder(), list[Partition]()

    def compile_entry(entry: str) -> tvm.IRModule:
        def lower_to_vm(_: tvm.IRModule) -> tvm.IRModule:
            partitions.append(pipeline.compilation.partition)
            _write_entry(builder, entry, pipeline.compilation)
            if entry == "main" or len(entries) == 1:
                with builder.function(PROGRAM_FUNCTION, []):
                    builder.emit_func_output(_make_byte_constant(encode_build(pipeline.compilation, mod, entry)))
            return finish_module(builder, (node for partition in partitions for node in partition.nodes))

        pipeline = Pipeline(options, entry)
        pipeline.passes.append(create_pass("LowerToVM", lower_to_vm))
        return pipeline.run(mod)

    if not entries:
        raise Refusal("The module has no public Relax function. Give the function to compile a `global_symbol`.")
    *_, result = map(compile_entry, entries)
    _check_offloaded(partitions)
    has_external_calls = any(isinstance(node.op, ExternalCall) for split in partitions for node in split.reasons)
    return relax.transform.RunCodegen()(result) if has_external_calls else result


def _check_offloaded(partitions: Sequence[Partition]) -> None:
    fallbacks = [(node, reasons[0]) for partition in partitions for node, reasons in partition.reasons.items()]
    if fallbacks and not any(partition.regions for partition in partitions):
        node, reason = fallbacks[0]
        raise Refusal(
            f"No operator of this module can run on the NPU. The first is {node.op.name}: {reason}. {reason.remedy} "
            "Import quantized models with tvm_npu.load, or compile for a CPU target."
        )


def _write_entry(builder: relax.BlockBuilder, name: str, compilation: Compilation) -> None:
    graph, program = compilation.partition.graph, compilation.program
    states = [address for address, _ in program.states]
    # Each result gets a tensor of its own, because the graph's may be a parameter or appear twice.
    results = [TensorAddress(replace(x.tensor, data=None), x.region, x.offset) for x in (*program.outputs, *states)]
    outputs, next_states = results[: len(program.outputs)], results[len(program.outputs) :]
    interface = replace(
        graph,
        outputs=tuple(address.tensor for address in outputs),
        states=tuple(state._replace(next=x.tensor) for state, x in zip(graph.states, next_states, strict=True)),
    )
    with write_function(builder, name, interface) as writer:
        memory = _MemoryWriter(writer, program)
        memory.write_tensors([*program.inputs, *states])
        if program.resident_weights:
            weights = make_constant(np.frombuffer(program.resident_weights, np.uint8))
            memory.write_tensors([TensorAddress(weights, Region.RESIDENT, 0)])
        for step in itertools.chain.from_iterable(map(program.expand_step, program.steps)):
            if isinstance(step, CpuStep):
                memory.read_tensors([x for x in step.inputs if isinstance(x, TensorAddress)])
                writer.write_node(step.node)
                memory.write_tensors(step.outputs)
            elif isinstance(step, InputCopy):
                memory.read_tensors([step.source])
                memory.write_tensors([step.target])
            else:
                memory.run_stream(step.payload)
        memory.read_tensors(results)
    if graph.states:
        with builder.function("initial_state" if name == "main" else f"{name}_initial_state", []):
            builder.emit_func_output(relax.Tuple(make_initial_state(graph)))


class _MemoryWriter:
    """Emits the packed calls that read or update the memory tensor, and tracks its latest value."""

    def __init__(self, writer: FunctionWriter, program: Program) -> None:
        self._writer, sizes = writer, program.region_sizes
        self._starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
        self._layout = relax.const(np.array([(key, self._starts[key], size) for key, size in sizes.items()]), "int64")
        self._constants = _make_byte_constant(program.constants)
        self._type = relax.TensorType((max(1, sum(sizes.values())),), "uint8")
        self._memory = writer.builder.emit(relax.op.zeros(self._type.shape, "uint8"), "memory")

    def write_tensors(self, addresses: Sequence[TensorAddress]) -> None:
        values = (self._writer.get_expr(address.tensor) for address in addresses)
        self._update_memory(packed_funcs.write_tensors, self._get_offsets(addresses), *values)

    def read_tensors(self, addresses: Sequence[TensorAddress]) -> None:
        if tensors := [address.tensor for address in addresses]:
            arguments = [self._memory, self._get_offsets(addresses)]
            self._writer.bind_results(
                _call_packed(packed_funcs.read_tensors, arguments, to_relax_type(tensors)), tensors
            )

    def run_stream(self, payload: bytes) -> None:
        self._update_memory(packed_funcs.run_stream, self._layout, _make_byte_constant(payload), self._constants)

    def _update_memory(self, function: Callable[..., None], *arguments: relax.Expr) -> None:
        call = _call_packed(function, [self._memory, *arguments], self._type)
        self._memory = self._writer.builder.emit(call, "memory")

    def _get_offsets(self, addresses: Sequence[TensorAddress]) -> relax.Expr:
        return relax.const(np.array([self._starts[x.region] + x.offset for x in addresses], np.int64), "int64")


def _call_packed(function: Callable[..., None], arguments: Sequence[relax.Expr], result_type: Any) -> relax.Expr:
    return relax.call_dps_packed(packed_funcs.get_global_name(function), arguments, result_type)


def _make_byte_constant(data: bytes) -> relax.Expr:
    return relax.const(np.frombuffer(data, np.uint8).copy(), "uint8")
