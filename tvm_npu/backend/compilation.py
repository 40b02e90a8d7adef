"""The result of the pipeline: a program, with the intermediate results that the views and the verifier read."""

from dataclasses import dataclass, replace

from relay_patterns.ir.graph import Graph
from relay_patterns.legalize import LoweredGraph
from relay_patterns.partition import Partition
from tir_passes.cascader.objective import Objective
from tir_passes.cascader.pareto import ParetoFront
from tir_passes.cascader.plan import Plan
from tvm_npu.backend.options import CompileOptions
from tvm_npu.backend.scheduling import ModelScheduler
from tvm_npu.runtime.dataflow_check import check_streams
from tvm_npu.runtime.program import Program
from tvm_npu.simulator.performance import PerformanceEstimate


@dataclass(frozen=True, eq=False)
class Compilation:
    graph: Graph  # The imported model in the form of `options.io_format`, before simplification.
    options: CompileOptions
    scheduler: ModelScheduler
    plan: Plan  # Its stripes and transfers correspond, in order, to the commands of the program's NPU steps.
    program: Program

    @property
    def partition(self) -> Partition:
        return self.scheduler.partition

    @property
    def legalized(self) -> LoweredGraph:
        return self.scheduler.legalized

    @property
    def front(self) -> ParetoFront:
        return self.scheduler.front

    @property
    def performance_estimates(self) -> tuple[PerformanceEstimate, ...]:
        """One estimate per NPU step, whose kernels and transfers are in plan order."""
        return tuple(self.scheduler.estimate_stream(step.payload) for step in self.program.npu_steps)

    @property
    def cycles(self) -> int:
        """The estimated NPU cycles, with the invocations that a streamed input adds, but without CPU operators."""
        return self.scheduler.estimate_cycles(self.program)

    def rebuild_for_objective(self, objective: Objective) -> Compilation:
        """Select a plan for `objective` from the existing Pareto front, without repeating the search."""
        result = self.rebuild_with_plan(self.scheduler.select_plan(objective))
        check_streams(result.program, result.plan)
        return replace(result, options=replace(self.options, objective=objective))

    def rebuild_with_plan(self, plan: Plan) -> Compilation:
        """Return this compilation with `plan`, which must come from its Pareto front."""
        return replace(self, plan=plan, program=self.scheduler.build_program(plan))
