"""Compiles every subgraph of a .tflite file for the .tflite output format, and assigns each its part of the arena."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from ai_edge_litert import schema_py_generated as schema

from relay_patterns.ir.graph import Graph
from relay_patterns.ir.tensor import NARROW_TYPES, Tensor
from relay_patterns.target import make_target
from tir_passes.hardware.accelerator import ALIGNMENT
from tir_passes.support.errors import Refusal
from tir_passes.support.integer_math import round_up
from tvm_npu.backend.build import Build
from tvm_npu.backend.io_format import IOFormat
from tvm_npu.backend.options import CompileOptions
from tvm_npu.backend.pipeline import compile_adapted_graph, compile_model
from tvm_npu.backend.report import summarize_report
from tvm_npu.deploy.tflite_builtin import Builtin
from tvm_npu.deploy.tflite_fallback import ImportedSubgraph, convert_fallbacks, import_subgraph
from tvm_npu.deploy.tflite_writer import create_operator_code, to_schema_tensor
from tvm_npu.frontends import TFLITE, add_path_context, check_signature, read_file, read_graph, select_importer
from tvm_npu.frontends.tflite import file
from tvm_npu.frontends.tflite.compression import decompress_constants
from tvm_npu.frontends.tflite.custom_operators import has_strided_buffer
from tvm_npu.frontends.tflite.signatures import DEFAULT_SIGNATURE, read_signature, select_signature
from tvm_npu.frontends.tflite.subgraphs import get_callees, get_entry_points
from tvm_npu.frontends.tflite.validation import check_quantization, check_stored_form

_CONTROL_FLOW_CODES = ("WHILE", "IF")  # TFLite-Micro plans the memory of their callees, so those can be offloaded.


class CompiledSubgraph(NamedTuple):
    built: Build
    input_indices: tuple[int, ...]  # As in `ImportedSubgraph`.
    output_indices: tuple[int, ...]
    arena_offset: int = 0  # Where its arena starts in the interpreter's: above those of its callers.

    @property
    def working_bytes(self) -> int:
        """The size of its arena and state."""
        program = self.built.program
        alignment = max(ALIGNMENT, program.system.tensor_alignment)
        return round_up(program.arena_bytes, alignment) + program.state_bytes if program.states else program.arena_bytes


@dataclass(frozen=True, eq=False, repr=False)
class TfliteBuild:
    """The subgraphs of an output file. One that is neither compiled nor copied was inlined into its caller."""

    source: Any | None  # The parsed input file, if it is a .tflite.
    compiled: Mapping[int, CompiledSubgraph]  # The first is the default entry point.
    copied: Collection[int] = ()

    @classmethod
    def from_build(cls, built: Build) -> TfliteBuild:
        """Return `built`, which has no source file, as the only subgraph."""
        input_indices, output_indices = (tuple(range(len(x))) for x in (built.graph.inputs, built.graph.outputs))
        return cls(None, {0: CompiledSubgraph(built, input_indices, output_indices)})

    @property
    def arena_bytes(self) -> int:
        return max(subgraph.arena_offset + subgraph.working_bytes for subgraph in self.compiled.values())

    @cached_property
    def report(self) -> dict[str, Any]:
        """The report of the default entry point, with the memory and the operators of the whole file."""
        first, *others = subgraphs = list(self.compiled.values())
        reports = [subgraph.built.report for subgraph in subgraphs]
        report = reports[0] | {
            "inputs": reports[0]["inputs"][: len(first.input_indices)],
            "outputs": reports[0]["outputs"][: len(first.output_indices)],
        }
        if not others:
            return report
        system = first.built.program.system
        for key in ("flash_bytes", "state_bytes", "npu_regions", "npu_ops"):
            report[key] = sum(entry[key] for entry in reports)
        cache_bytes = max(subgraph.built.program.cache_bytes for subgraph in subgraphs)
        constant_bytes = report["flash_bytes"] if system.has_constants_in_sram else 0
        return report | {
            "sram_bytes": (cache_bytes if system.has_cache else self.arena_bytes) + constant_bytes,
            "dram_bytes": self.arena_bytes if system.has_cache else 0,
            "cpu_ops": [op for entry in reports for op in entry["cpu_ops"]],
            "subgraphs": [
                {"index": index} | {key: entry[key] for key in ("signature", "sram_bytes", "flash_bytes", "cycles")}
                for index, entry in zip(self.compiled, reports, strict=True)
            ],
        }

    def __repr__(self) -> str:
        lines = [
            f"  Subgraph {entry['index']}: {entry['cycles']:,} cycles for each call, estimated"
            for entry in self.report.get("subgraphs", ())[1:]
        ]
        return "\n".join([summarize_report(self.report), *lines])


def convert_build(built: Build) -> TfliteBuild:
    """Return `built` for the .tflite format. It is recompiled if the interpreter has more to do than run it."""
    graph, options = built.graph, built.compilation.options
    if graph.tflite is None:
        if built.program.cpu_steps:
            with make_target(options.system.architecture):
                graph = convert_fallbacks(graph)
            built = Build(compile_adapted_graph(graph, options))
        return TfliteBuild.from_build(built)
    model = file.parse_model(graph.tflite)
    if built.program.cpu_steps or len(get_entry_points(model)) > 1 or has_strided_buffer(model):
        return compile_tflite(graph.tflite, options)
    _prepare_source(model)
    main = model.subgraphs[0]
    return TfliteBuild(model, {0: CompiledSubgraph(built, tuple(main.inputs), tuple(main.outputs))})


def compile_file(path: Path, options: CompileOptions, ignored_codes: Collection[str] = ()) -> TfliteBuild:
    """Compile a model file of any format. The operators of a .tflite file need no kernel of ours."""
    options.memory.check_output_format("tflite")
    data = read_file(path)
    if select_importer(path, data) is not TFLITE:
        return convert_build(Build(compile_model(read_graph(path), options)))
    with add_path_context(path):
        return compile_tflite(data, options, ignored_codes)


def compile_tflite(data: bytes, options: CompileOptions, ignored_codes: Collection[str] = ()) -> TfliteBuild:
    """Compile all signatures, or only `options.signature`. Operators in `ignored_codes` stay on the CPU."""
    model = file.parse_model(data) if options.signature is None else select_signature(data, options.signature)[1]
    check_signature(Graph((), (), (), signature=read_signature(model)), options.signature)
    _prepare_source(model)
    _dequantize_detection_inputs(model)
    if has_strided_buffer(model):
        _copy_buffer_outputs(model)
    entry_points = sorted(get_entry_points(model), key=lambda index: not _is_default_signature(model, index))
    with make_target(options.system.architecture):
        imported, callees = _import_subgraphs(model, entry_points, options.io_format, ignored_codes)
        if not imported:
            check_quantization(model)
            imported = {0: import_subgraph(model, 0, options.io_format, ignored_codes)}
    compiled = _compile_subgraphs(imported, callees, entry_points, options)
    return TfliteBuild(model, {index: compiled[index] for index in imported}, callees.keys() - imported.keys())


def _prepare_source(model: Any) -> None:
    check_stored_form(model)
    decompress_constants(model)
    operators = [operator for subgraph in model.subgraphs for operator in subgraph.operators]
    references = [definition.subgraphIndex for definition in model.signatureDefs or ()]
    for index in (*references, *(callee for operator in operators for callee in get_callees(operator))):
        if not 0 <= index < len(model.subgraphs):
            raise Refusal(f"The model refers to subgraph {index} of {len(model.subgraphs)}. {file.MALFORMED_MESSAGE}")
    for stored in (stored for subgraph in model.subgraphs for stored in subgraph.tensors if stored.externalBuffer):
        file.decode_tensor(model, stored)  # This refuses the tensor, whose data a copy would lose.


def _is_default_signature(model: Any, index: int) -> bool:
    signature = read_signature(model, index)
    return signature is not None and signature.name == DEFAULT_SIGNATURE


def _import_subgraphs(
    model: Any, entry_points: list[int], io_format: IOFormat, ignored_codes: Collection[str]
) -> tuple[dict[int, ImportedSubgraph], dict[int, set[int]]]:
    """Return the subgraphs that have work for the NPU, and the callees of each subgraph that is still in use."""
    imported: dict[int, ImportedSubgraph] = {}
    callees: dict[int, set[int]] = {}
    worklist = [(index, True) for index in entry_points]
    for index, can_offload in worklist:
        if index in callees:
            continue
        operators, is_entry_point = model.subgraphs[index].operators, index in entry_points
        if can_offload:
            subgraph = import_subgraph(model, index, io_format if is_entry_point else IOFormat(), ignored_codes)
            if _has_npu_work(subgraph.graph, is_entry_point):
                imported[index] = subgraph._replace(
                    graph=replace(subgraph.graph, signature=read_signature(model, index))
                )
                operators = [node.op.operator for node in subgraph.graph.nodes if isinstance(node.op, Builtin)]
                operators = [operator for operator in operators if get_callees(operator)]
        callees[index] = {callee for operator in operators for callee in get_callees(operator)}
        for operator in operators:
            is_control_flow = file.get_operator_code(model, operator) in _CONTROL_FLOW_CODES
            worklist += [(callee, can_offload and is_control_flow) for callee in get_callees(operator)]
    return imported, callees


def _has_npu_work(graph: Graph, is_entry_point: bool) -> bool:
    """A loop counter or condition alone is faster on the CPU than a call of the NPU's driver."""
    dtypes = {
        x.dtype for node in graph.nodes if not isinstance(node.op, Builtin) for x in (*node.inputs, *node.outputs)
    }
    return any(not dtype.startswith("float") if is_entry_point else dtype in NARROW_TYPES for dtype in dtypes)


def _compile_subgraphs(
    imported: Mapping[int, ImportedSubgraph],
    callees: Mapping[int, set[int]],
    entry_points: Collection[int],
    options: CompileOptions,
) -> dict[int, CompiledSubgraph]:
    """A callee's arena lies above its caller's, so under a budget it takes the least SRAM and leaves the rest."""
    objective, system = options.objective, options.system
    alignment = max(ALIGNMENT, system.tensor_alignment)
    try:
        order = list(TopologicalSorter(callees).static_order())  # Callees come first.
    except CycleError as error:
        raise Refusal(f"The subgraphs {error.args[1]} call each other. {file.MALFORMED_MESSAGE}") from error
    if objective.cycle_budget is not None and imported.keys() - entry_points:
        raise Refusal("The cycles of this model depend on its control flow. Omit --cycle-budget.")
    compiled: dict[int, CompiledSubgraph] = {}
    stack_bytes: dict[int, int] = {}  # The arena of each subgraph together with those of its callees.
    for index in order:
        stack_bytes[index] = max((stack_bytes[callee] for callee in callees[index]), default=0)
        if index not in imported:
            continue
        reserved_bytes = 0 if system.has_cache else stack_bytes[index]
        flash_bytes = sum(subgraph.built.program.flash_bytes for subgraph in compiled.values())
        reserved_bytes += flash_bytes if system.has_constants_in_sram else 0
        graph, input_indices, output_indices = imported[index]
        built = _compile_subgraph(graph, options, reserved_bytes, flash_bytes, index in entry_points)
        compiled[index] = CompiledSubgraph(built, input_indices, output_indices)
        stack_bytes[index] += round_up(compiled[index].working_bytes, alignment)
    offsets = dict.fromkeys(order, 0)
    for index in reversed(order):
        end = offsets[index]
        if index in compiled:
            compiled[index] = compiled[index]._replace(arena_offset=end)
            end += round_up(compiled[index].working_bytes, alignment)
        offsets |= {callee: max(offsets[callee], end) for callee in callees[index]}
    return compiled


def _compile_subgraph(
    graph: Graph, options: CompileOptions, reserved_bytes: int, flash_bytes: int, is_entry_point: bool
) -> Build:
    """Other subgraphs take `reserved_bytes` of the SRAM and `flash_bytes` of the flash that `options` allows."""
    objective, system = options.objective, options.system

    def reduce_limit(limit: int | None, used_bytes: int = reserved_bytes) -> int | None:
        return None if limit is None else max(0, limit - used_bytes)

    flash_budget = reduce_limit(objective.flash_budget, flash_bytes)
    objective = replace(objective, sram_budget=reduce_limit(objective.sram_budget), flash_budget=flash_budget)
    if not is_entry_point and objective.sram_budget is not None:
        objective = replace(objective, optimise="Size")
    reduced = replace(options, objective=objective, system=replace(system, sram_limit=reduce_limit(system.sram_limit)))
    try:
        return Build(replace(compile_adapted_graph(graph, reduced), options=options))
    except Refusal as refusal:
        if not reserved_bytes + flash_bytes:
            raise
        others = f"Other subgraphs take {reserved_bytes:,} bytes of SRAM and {flash_bytes:,} of flash"
        raise Refusal(f"{others}, which the budgets below exclude. {refusal}") from refusal


def _dequantize_detection_inputs(model: Any) -> None:
    """TFLite-Micro's detection post-processing takes only float32. The importer folds the anchors' DEQUANTIZE."""
    model.operatorCodes = [*(model.operatorCodes or ()), create_operator_code("DEQUANTIZE")]
    for subgraph in model.subgraphs:
        operators, tensors = [], subgraph.tensors
        for operator in subgraph.operators:
            if file.get_operator_code(model, operator) == "TFLite_Detection_PostProcess":
                for position, index in enumerate(operator.inputs):
                    if (stored := tensors[index]).type != schema.TensorType.FLOAT32:
                        operator.inputs[position] = len(tensors)
                        opcode_index = len(model.operatorCodes) - 1
                        operators.append(schema.OperatorT(opcode_index, [index], [len(tensors)], intermediates=[]))
                        tensors.append(to_schema_tensor(Tensor(f"{stored.name}/float", tuple(stored.shape), "float32")))
                        tensors[-1].shapeSignature = stored.shapeSignature
            operators.append(operator)
        subgraph.operators = operators


def _copy_buffer_outputs(model: Any) -> None:
    """The output of an interpreter's CIRCULAR_BUFFER lies outside the arena, so a RESHAPE copies it for the NPU."""
    model.operatorCodes.append(create_operator_code("RESHAPE"))
    for subgraph in model.subgraphs:
        operators, tensors = [], subgraph.tensors
        for operator in subgraph.operators:
            operators.append(operator)
            if file.get_operator_code(model, operator) == "CIRCULAR_BUFFER" and operator.outputs:
                output, history = tensors[operator.outputs[0]], copy.copy(tensors[operator.outputs[0]])
                history.name = history.stored_name = f"{output.name}/history"
                history.isVariable, output.isVariable = True, False
                reshape = schema.OperatorT(len(model.operatorCodes) - 1, [len(tensors)], operator.outputs)
                reshape.builtinOptionsType, reshape.intermediates = schema.BuiltinOptions.ReshapeOptions, []
                reshape.builtinOptions = schema.ReshapeOptionsT(output.shape)
                operator.outputs = reshape.inputs[:]
                operators.append(reshape)
                tensors.append(history)
        subgraph.operators = operators
