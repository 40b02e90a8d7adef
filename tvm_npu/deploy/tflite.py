"""A drop-in replacement for Vela's output: `ethos-u` custom operators and builtins in one planned arena."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from relay_patterns.ir.tensor import Quantization, Tensor
from tir_passes.hardware.accelerator import ALIGNMENT, Region
from tir_passes.support.integer_math import round_up
from tvm_npu.codegen.encoder import get_encoder
from tvm_npu.deploy.state import get_reset_fills, get_state_fills, serialize_initial_state
from tvm_npu.deploy.tflite_build import TfliteBuild
from tvm_npu.deploy.tflite_builtin import Builtin
from tvm_npu.deploy.tflite_writer import TfliteWriter, to_schema_tensor
from tvm_npu.frontends.tflite import file
from tvm_npu.frontends.tflite.subgraphs import get_callees, get_entry_points
from tvm_npu.runtime.program import CpuStep, NpuStep, TensorAddress

_ETHOS_U_OPCODE = schema.OperatorCodeT(
    schema.BuiltinOperator.CUSTOM, "ethos-u", builtinCode=schema.BuiltinOperator.CUSTOM
)
# The only custom option that the ethos-u kernel accepts.
_ETHOS_U_OPERATOR = schema.OperatorT(customOptions=list(flexbuffers.Dumps(1)))
_MAX_BASE_ADDRESSES = 8  # The kernel passes only this many operands after the command stream to the driver.


def generate_files(build: TfliteBuild, name: str) -> dict[str, bytes]:
    return {f"{name}.tflite": encode_model(build)}


def encode_model(build: TfliteBuild) -> bytes:
    writer = TfliteWriter(build.source)
    for index in build.compiled:
        _SubgraphEncoder(writer, build, index).emit_subgraph()
    for index in sorted(build.copied):
        writer.copy_subgraph(build.source, index)
    for definition in (build.source and build.source.signatureDefs) or ():
        writer.copy_signature(build.source, definition)
    return writer.serialize_model()


def _make_flat_tensor(name: str, size: int) -> Any:
    return to_schema_tensor(Tensor(name, (size,), "uint8"))


def _create_state_tensor(name: str, size: int, reset_byte: int) -> Tensor:
    """The interpreter resets an int8 variable to its zero point."""
    return Tensor(name, (size,), "int8", Quantization(1.0, (reset_byte ^ 128) - 128))


def _is_overlapping(first: TensorAddress, second: TensorAddress) -> bool:
    return first.offset < second.offset + second.nbytes and second.offset < first.offset + first.nbytes


class _SubgraphEncoder:
    """State lies at the end of the arena, and is kept in the way that the firmware already knows from Vela.

    That is resource variables if the model had any, and else variable tensors, which can start as one repeated byte.
    Variable tensors need an arena that no other compiled subgraph uses, and NXP's delegate never updates them.
    """

    def __init__(self, writer: TfliteWriter, build: TfliteBuild, index: int) -> None:
        self.writer, self.source, self.index, self.subgraph = writer, build.source, index, build.compiled[index]
        self.program = program = self.subgraph.built.program.merge_state_into_arena()
        self.state = serialize_initial_state(self.subgraph.built.program)
        self.state_offset = program.arena_bytes - len(self.state)
        operators = self.source.subgraphs[index].operators if self.source else []
        codes = {file.get_operator_code(self.source, operator): operator for operator in operators}
        is_arena_shared = (
            index != 0 or len(build.compiled) > 1 or (self.source and len(get_entry_points(self.source)) > 1)
        )
        needs_resources = "VAR_HANDLE" in codes or is_arena_shared or program.system.uses_delegate
        self.fills = None if self.state and needs_resources else get_state_fills(program)
        # The new initializer takes the index of the one that it replaces.
        initializers = get_callees(codes["CALL_ONCE"]) if "CALL_ONCE" in codes else []
        self.initializer_index = next((i for i in initializers if i not in (*build.copied, *build.compiled)), None)
        self.main = writer.start_subgraph(index)
        self.indices: dict[tuple[Any, ...], int] = {}
        self.copies: dict[Any, int] = {}  # The index of each tensor that is copied from the source file.
        self.written: list[TensorAddress] = []  # Written by the application or the CPU since the last NPU operator.
        self.variables: list[int] = []
        self.npu_operators: list[Any] = []

        constants = program.constants or bytes(ALIGNMENT)  # A tensor with an empty buffer is not a constant.
        arena_bytes = round_up(program.arena_bytes or 1, ALIGNMENT)
        weights = writer.add_tensor(_make_flat_tensor("weights", len(constants)), data=constants)
        scratch = fast_scratch = writer.add_tensor(
            _make_flat_tensor("scratch", arena_bytes), self.subgraph.arena_offset
        )
        if program.cache_bytes:  # Reserve space above all arenas in case the driver has no fast memory to substitute.
            offset = round_up(build.arena_bytes or 1, ALIGNMENT)
            fast_scratch = writer.add_tensor(_make_flat_tensor("scratch_fast", program.cache_bytes), offset)
        self.regions = [weights, scratch, fast_scratch]

    def emit_subgraph(self) -> None:
        self.main.inputs = self._map_interface("inputs", self._write_slot)
        if self.fills is None:
            self._emit_with_resource_variable()
        else:
            self._emit_with_variable_tensors()

    def _emit_with_variable_tensors(self) -> None:
        for index, (offset, byte, size) in enumerate(self.fills or ()):
            stored = to_schema_tensor(_create_state_tensor(f"state_{index}", size, byte))
            stored.isVariable = True
            self.variables.append(self.writer.add_tensor(stored, offset))
        self._emit_steps()
        if self.variables and self.main.operators[-1:] != self.npu_operators[-1:]:
            # After a tensor's last use, the interpreter would reuse its memory for the CPU kernels' scratch buffers.
            self._add_empty_stream("keep_state")
        self._pad_operands()

    def _emit_with_resource_variable(self) -> None:
        writer = self.writer
        addresses = [
            TensorAddress(_create_state_tensor(f"state_{number}", size, byte), Region.ARENA, offset)
            for number, (offset, byte, size) in enumerate(get_reset_fills(self.program))
        ]

        def emit_handle(name: str) -> int:
            index = writer.add_tensor(schema.TensorT(name=f"{name}_handle", shape=[], type=schema.TensorType.RESOURCE))
            writer.add_builtin("VAR_HANDLE", [], [index], container=f"tvm_npu_{self.index}", sharedName=name)
            return index

        initializer_index = self.initializer_index or writer.add_subgraph("initialize")
        writer.add_builtin("CALL_ONCE", [], initSubgraphIndex=initializer_index)
        handles = [emit_handle(address.tensor.name) for address in addresses]
        for variable, address in zip(handles, addresses, strict=True):
            writer.add_builtin("READ_VARIABLE", [variable], [self._write_slot(address)])
        self._emit_steps()
        for variable, address in zip(handles, addresses, strict=True):
            updated = replace(address, tensor=replace(address.tensor, name=f"{address.tensor.name}_next"))
            writer.add_builtin("ASSIGN_VARIABLE", [variable, self._read_slot(updated)])
        self._pad_operands()
        writer.start_subgraph(initializer_index)
        for address in addresses:
            initial = writer.add_tensor(
                to_schema_tensor(address.tensor),
                data=self.state[address.offset - self.state_offset :][: address.nbytes],
            )
            writer.add_builtin("ASSIGN_VARIABLE", [emit_handle(address.tensor.name), initial])

    def _emit_steps(self) -> None:
        for step in self.program.steps:
            if isinstance(step, CpuStep):
                self._emit_cpu_operator(step)
            elif isinstance(step, NpuStep):
                self._emit_npu_operator(step.name, step.payload)
        self.main.outputs = self._map_interface("outputs", self._read_slot)

    def _emit_npu_operator(self, name: str, stream: bytes) -> None:
        """The streams reach everything through the scratch tensor, so the other operands only state the data flow.

        NXP's delegate has an arena of its own, and copies exactly those operands. `_read_slot` adds the outputs.
        """
        payload = self.writer.add_tensor(_make_flat_tensor(f"{name}_command_stream", len(stream)), data=stream)
        inputs = [payload, *self.regions, *map(self._get_arena_tensor_index, self.written), *self.variables]
        self.writer.add_operator(_ETHOS_U_OPCODE, _ETHOS_U_OPERATOR, inputs)
        self.npu_operators.append(self.main.operators[-1])
        self.written = []

    def _add_empty_stream(self, name: str) -> None:
        self._emit_npu_operator(name, get_encoder(self.program.system.architecture).encode_empty_stream())

    def _write_slot(self, address: TensorAddress) -> int:
        """Return the index of a tensor that the application or a CPU operator writes."""
        self.written.append(address)
        return self._get_arena_tensor_index(address)

    def _read_slot(self, address: TensorAddress) -> int:
        """Return the index of a tensor that the CPU reads. Without a producer, it becomes an `ethos-u` output."""
        if self._get_tensor_key(address) not in self.indices:
            if not self.npu_operators or any(_is_overlapping(address, other) for other in self.written):
                # It aliases a tensor that the CPU wrote, and aliasing works only within the delegate's arena.
                self._add_empty_stream(f"alias_{len(self.npu_operators)}")
            self.npu_operators[-1].outputs.append(self._get_arena_tensor_index(address))
        return self._get_arena_tensor_index(address)

    def _pad_operands(self) -> None:
        """Insert empty inputs until no unaligned operand is among the base addresses, which the driver checks."""
        unaligned = {index for (*_, offset), index in self.indices.items() if offset % ALIGNMENT}
        start = 1 + len(self.regions)
        for operator in self.npu_operators:
            while not unaligned.isdisjoint((operator.inputs + operator.outputs)[1 : 1 + _MAX_BASE_ADDRESSES]):
                operator.inputs.insert(
                    start,
                    self._get_arena_tensor_index(TensorAddress(Tensor("padding", (0,), "uint8"), Region.ARENA, 0)),
                )

    def _emit_cpu_operator(self, step: CpuStep) -> None:
        op = step.node.op
        assert isinstance(op, Builtin)
        operator, file_tensors = copy.copy(op.operator), op.subgraph.tensors
        bindings = dict(zip(op.input_indices, step.inputs, strict=False))
        bindings |= zip(op.output_indices, step.outputs, strict=False)

        def map_tensor_index(index: int, access_slot: Callable[[TensorAddress], int]) -> int:
            if index < 0:
                return index
            if index not in bindings or file.get_buffer_data(op.model, file_tensors[index]) is not None:
                return self._copy_tensor(op.model, file_tensors[index])
            value, declared = bindings[index], file.decode_tensor(op.model, file_tensors[index])
            # The file may declare the same bytes with another name and quantization.
            if isinstance(value, TensorAddress):
                return access_slot(replace(value, tensor=replace(declared, shape=value.tensor.shape)))
            assert value.data is not None
            stored = to_schema_tensor(replace(declared, shape=value.shape))
            return self.writer.add_tensor(stored, data=value.data.tobytes())

        operator.intermediates = [self._copy_tensor(op.model, file_tensors[index]) for index in operator.intermediates]
        inputs = [map_tensor_index(index, self._read_slot) for index in operator.inputs]
        outputs = [map_tensor_index(index, self._write_slot) for index in operator.outputs]
        self.writer.add_operator(op.model.operatorCodes[operator.opcodeIndex], operator, inputs, outputs)

    def _copy_tensor(self, model: Any, stored: Any) -> int:
        if stored not in self.copies:
            self.copies[stored] = self.writer.copy_tensor(model, stored)
        return self.copies[stored]

    def _map_interface(self, role: str, access_slot: Callable[[TensorAddress], int]) -> list[int]:
        """Return the subgraph's "inputs" or "outputs", with the order and the stored names of the source file."""
        source_indices = getattr(self.subgraph, f"{role.removesuffix('s')}_indices")
        indices = [access_slot(address) for address in getattr(self.program, role)[: len(source_indices)]]
        if self.source is None:
            return indices
        source = self.source.subgraphs[self.index]
        planned = dict(zip(source_indices, indices, strict=True))
        for source_index, index in planned.items():
            original, stored = source.tensors[source_index], self.main.tensors[index]
            stored.name = original.stored_name
            if stored.type == original.type:  # This keeps `min` and `max`, which old uint8 firmware reads.
                stored.quantization = original.quantization
        return [
            planned[index] if index in planned else self._copy_tensor(self.source, source.tensors[index])
            for index in getattr(source, role)
        ]

    @staticmethod
    def _get_tensor_key(address: TensorAddress) -> tuple[Any, ...]:
        x = address.tensor
        return x.name, x.shape, x.dtype, x.quantization, address.offset

    def _get_arena_tensor_index(self, address: TensorAddress) -> int:
        if (key := self._get_tensor_key(address)) not in self.indices:
            self.indices[key] = self.writer.add_tensor(
                to_schema_tensor(address.tensor), self.subgraph.arena_offset + address.offset
            )
        return self.indices[key]
