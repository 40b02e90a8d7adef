"""Lowers a quantized program with ExecuTorch, and compiles each delegate with tvm-npu."""

import argparse
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from executorch import exir
from executorch.backends.arm.arm_vela import VelaIO, VelaIOLayout
from executorch.backends.arm.ethosu import EthosUBackend, EthosUPartitioner
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.backend.backend_details import DelegateScratchSpec
from executorch.exir.lowered_backend_module import LoweredBackendModule, get_lowered_submodules

from relay_patterns.ir.graph import Graph
from tir_passes.cascader.objective import Objective
from tir_passes.support.errors import Refusal
from tvm_npu.api import Built
from tvm_npu.backend.compilation import Compilation
from tvm_npu.backend.options import CompileOptions, parse_options
from tvm_npu.backend.pipeline import compile_model
from tvm_npu.deploy.executorch_payload import BLOCK_ALIGNMENT, encode_blocks, make_blocks
from tvm_npu.executorch.partitioner import TvmNpuBackend, TvmNpuPartitioner
from tvm_npu.frontends.pytorch.fx_graph import read_exported_program, to_memory_order
from tvm_npu.frontends.pytorch.reader import convert_program

_OBJECTIVE_KEYWORDS = ("optimise", "sram_budget", "cycle_budget", "flash_budget")


@dataclass(frozen=True)
class MethodReport:
    delegates: list[Built]  # In execution order.
    cpu_layers: Mapping[str, str]  # The reason why each other layer was not delegated, by its name.

    def __deepcopy__(self, memo: object) -> MethodReport:
        """Keep the edge program copyable: a build holds the state of its search, which is not."""
        return self

    def __str__(self) -> str:
        delegates = (f"Delegate {index}: {built!r}" for index, built in enumerate(self.delegates))
        return "\n".join([*delegates, *(f"Not delegated, {name!r}: {text}" for name, text in self.cpu_layers.items())])


def to_edge_transform_and_lower(
    programs: Any, transform_passes: Any = None, partitioner: Any = None, *args: Any, **keywords: Any
) -> Any:
    """Call ExecuTorch's function of this name, with tvm-npu in place of each `EthosUPartitioner` and Vela.

    It also takes the objective keywords of `tvm_npu.build`. The result has `npu_reports`: a `MethodReport` per method.
    """
    objective_keywords = {key: keywords.pop(key) for key in _OBJECTIVE_KEYWORDS if key in keywords}
    methods = list(programs) if isinstance(programs, dict) else ["forward"]
    requested = partitioner if isinstance(partitioner, dict) else dict.fromkeys(methods, partitioner or [])
    partitioners, targets = {method: list(items) for method, items in requested.items()}, {}
    for method, items in partitioners.items():
        for index, item in enumerate(items):
            if isinstance(item, EthosUPartitioner):
                if method in targets or item.additional_checks:
                    raise Refusal("tvm-npu's rules select the layers. Pass one EthosUPartitioner, without checks.")
                options = _parse_compile_spec(item.compile_spec, objective_keywords)
                items[index] = TvmNpuPartitioner(options.system.architecture)
                targets[method] = items[index], item.compile_spec, options
    if not targets:
        raise Refusal("No NPU is selected. Pass partitioner=[EthosUPartitioner(compile_spec)].")
    edge = exir.to_edge_transform_and_lower(programs, transform_passes, partitioners, *args, **keywords)
    edge.npu_reports = {
        method: MethodReport(_compile_delegates(edge.exported_program(method), spec, options), replacement.reasons)
        for method, (replacement, spec, options) in targets.items()
    }
    return edge


def _parse_compile_spec(spec: Any, objective_keywords: Mapping[str, Any]) -> CompileOptions:
    """Read Vela's flags for the system and the objective. Its other flags do not apply to tvm-npu."""
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False, exit_on_error=False)
    parser.add_argument("--config", action="append")
    parser.add_argument("--arena-cache-size", type=int)
    parser.add_argument("--optimise", default="Performance")
    for flag in ("--system-config", "--memory-mode"):
        parser.add_argument(flag)
    try:  # As in Arm's backend, one item may hold several flags.
        flags = vars(parser.parse_known_args(" ".join(spec.compiler_flags).split())[0])
    except argparse.ArgumentError as error:
        raise Refusal(f"The compile spec is invalid: {error}. Correct its extra_flags.") from error
    sram_limit = flags.pop("arena_cache_size")
    options = parse_options(spec.target, **{**flags, **objective_keywords})
    return options if sram_limit is None else replace(options, system=replace(options.system, sram_limit=sram_limit))


def _compile_delegates(program: Any, spec: Any, options: CompileOptions) -> list[Built]:
    modules = {
        name: module
        for name, module, _ in get_lowered_submodules(program.graph_module)
        if module.backend_id == TvmNpuBackend.__name__
    }
    graphs = [
        convert_program(to_memory_order(read_exported_program(module.original_module), module.original_module))
        for module in modules.values()
    ]
    compilations = _compile_within_budgets(graphs, options)
    compilations = [_fit_scratch(compilation, spec.max_scratch_size) for compilation in compilations]
    for (name, module), compilation in zip(modules.items(), compilations, strict=True):
        setattr(program.graph_module, name, _create_delegate(module, compilation, spec))
    return [Built(compilation) for compilation in compilations]


def _compile_within_budgets(graphs: Sequence[Graph], options: CompileOptions) -> list[Compilation]:
    """Delegates run in turn, so each may use the whole SRAM budget. They share the other budgets in proportion."""
    objective = options.objective
    if len(graphs) == 1 or (objective.cycle_budget, objective.flash_budget) == (None, None):
        return [compile_model(graph, options) for graph in graphs]
    unshared = replace(options, objective=Objective(sram_budget=objective.sram_budget))
    compilations = [compile_model(graph, unshared) for graph in graphs]
    cycle_shares = _split_budget(objective.cycle_budget, [x.cycles for x in compilations])
    flash_shares = _split_budget(objective.flash_budget, [x.program.flash_bytes for x in compilations])
    return [
        compilation.rebuild_for_objective(replace(objective, cycle_budget=cycles, flash_budget=flash_bytes))
        for compilation, cycles, flash_bytes in zip(compilations, cycle_shares, flash_shares, strict=True)
    ]


def _split_budget(budget: int | None, costs: Sequence[int]) -> list[int | None]:
    return [budget and budget * cost // sum(costs) for cost in costs]


def _fit_scratch(compilation: Compilation, max_scratch_size: int | None) -> Compilation:
    program = compilation.program
    if max_scratch_size is None or program.arena_bytes <= max_scratch_size:
        return compilation
    if not program.system.has_cache:
        budget = max_scratch_size + program.sram_bytes - program.arena_bytes
        compilation = compilation.rebuild_for_objective(replace(compilation.options.objective, sram_budget=budget))
    if (size := compilation.program.arena_bytes) > max_scratch_size:
        raise Refusal(f"A delegate needs {size:,} bytes of scratch. Raise max_scratch_size from {max_scratch_size:,}.")
    return compilation


def _create_delegate(module: Any, compilation: Compilation, spec: Any) -> Any:
    program, store, external_keys = compilation.program, NamedDataStore(), {}
    blocks = make_blocks(program)
    for name, tag in spec.external_block_placements.to_block_placements().items():
        external_keys[name] = hashlib.sha256(tag.encode() + blocks[name]).hexdigest()
        store.add_named_data(external_keys[name], blocks[name], alignment=BLOCK_ALIGNMENT, external_tag=tag)
    scratch = DelegateScratchSpec(nbytes=program.arena_bytes, label="ethosu_scratch")
    delegate = LoweredBackendModule(
        module.original_module,
        EthosUBackend.__name__,
        encode_blocks(blocks, external_keys),
        EthosUPartitioner(spec).delegation_spec.compile_specs,
        store.get_named_data_store_output() if external_keys else None,
        [scratch] if spec.plan_delegate_scratch else [],
    )
    inputs, outputs = (
        tuple(VelaIO(x.offset, x.nbytes, int(x.region)) for x in addresses)
        for addresses in (program.inputs, program.outputs)
    )
    # EthosUMemoryPlanning reads this layout to alias the delegate's tensors into its scratch.
    layout = VelaIOLayout(program.arena_bytes, inputs, outputs)
    delegate.meta = module.meta | {"_delegate_info_meta": {"vela_io": layout}}
    return delegate
