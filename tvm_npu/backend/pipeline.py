"""The one sequence of TVM passes behind the commands, `tvm_npu.build`, `tvm.compile` and `RunCodegen`."""

import functools
from dataclasses import replace

import tvm

from relay_patterns import CODEGEN
from relay_patterns.ir.graph import Graph
from relay_patterns.legalize.layer_limit import check_layer_limit
from relay_patterns.transform import GraphPasses, create_pass
from tir_passes.cascader.plan import Plan
from tir_passes.support.errors import Refusal
from tvm_npu.backend.compilation import Compilation
from tvm_npu.backend.cpu_cycles import estimate_cpu_cycles
from tvm_npu.backend.io_format import IOFormat
from tvm_npu.backend.options import CompileOptions
from tvm_npu.backend.scheduling import ModelScheduler
from tvm_npu.frontends import check_signature
from tvm_npu.runtime.dataflow_check import check_streams
from tvm_npu.support.garbage_collection import reduce_collection_rate


class Pipeline:
    """The passes for one entry function. They fill `compilation`, because module attributes cannot hold it."""

    compilation: Compilation
    _scheduler: ModelScheduler
    _plan: Plan

    def __init__(self, options: CompileOptions, entry: str = "main") -> None:
        self._options = options
        # A streamed input needs the NPU to read it, directly or after pointwise CPU operators.
        cost_model = None if options.memory.streamed_input else estimate_cpu_cycles
        architecture = options.system.architecture
        check_graph = functools.partial(check_layer_limit, architecture=architecture, cost_model=cost_model)
        self._graph_passes = GraphPasses(architecture, entry, self._adapt_graph, cost_model, check_graph)
        self.passes = [
            *self._graph_passes.create_passes(),
            create_pass("LowerToTIR", self._lower_to_tir),
            *(
                create_pass(name, functools.partial(self._run_transform, name))
                for name in ("MergeConstants", "AssignAddresses")
            ),
            create_pass("EncodeCommandStream", self._encode_command_streams),
        ]

    @reduce_collection_rate()
    def run(self, model: Graph | tvm.IRModule) -> tvm.IRModule:
        disabled = set(map(str, tvm.transform.PassContext.current().disabled_pass))
        if names := [step.info.name for step in self.passes if step.info.name in disabled]:
            raise Refusal(f"The pass {names[0]} is required. Remove it from `disabled_pass`.")
        mod = self._graph_passes.write_canonical_module(model) if isinstance(model, Graph) else model
        return tvm.transform.Sequential(self.passes, name=CODEGEN)(mod)

    def insert_pass(self, name: str, inserted: tvm.transform.Pass) -> None:
        """Run `inserted` after the pass called `name`."""
        self.passes.insert([step.info.name for step in self.passes].index(name) + 1, inserted)

    def _adapt_graph(self, graph: Graph) -> Graph:
        adapted = self._options.io_format.apply_to_graph(check_signature(graph, self._options.signature))
        return replace(adapted, tflite=graph.tflite)  # The .tflite output applies the options to the file again.

    def _lower_to_tir(self, mod: tvm.IRModule) -> tvm.IRModule:
        self._scheduler = ModelScheduler(
            self._graph_passes.get_partition(mod), self._options.system, self._options.memory
        )
        self._plan = self._scheduler.select_plan(self._options.objective)
        return self._scheduler.emit_records(self._plan).clone()

    def _run_transform(self, name: str, mod: tvm.IRModule) -> tvm.IRModule:
        return self._scheduler.transforms[name](mod)

    def _encode_command_streams(self, mod: tvm.IRModule) -> tvm.IRModule:
        mod = self._run_transform("EncodeCommandStream", mod)
        program = self._scheduler.link_program(self._plan, mod)
        check_streams(program, self._plan)
        source_graph = self._graph_passes.source_graph
        self.compilation = Compilation(source_graph, self._options, self._scheduler, self._plan, program)
        return mod


def compile_model(model: Graph | tvm.IRModule, options: CompileOptions) -> Compilation:
    pipeline = Pipeline(options)
    pipeline.run(model)
    return pipeline.compilation


def recompile_graph(compilation: Compilation, graph: Graph) -> Compilation:
    """Compile a variant of `compilation.graph`, to which the input and output format has already been applied."""
    return compile_adapted_graph(graph, compilation.options)


def compile_adapted_graph(graph: Graph, options: CompileOptions) -> Compilation:
    """Compile a graph that already has the signature and the input and output format of `options`."""
    return replace(compile_model(graph, replace(options, io_format=IOFormat(), signature=None)), options=options)
