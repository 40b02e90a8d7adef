"""Compile .tflite models with tvm-npu and with Vela, estimate both with the simulator, and print a comparison.

    python scripts/benchmark.py MODELS_DIR [--only NAMES.txt] [--verify] [--plot FILE.svg]

Float inputs and outputs are stripped for both, since Vela's raw format has no CPU. Cycles are estimates.
"""

import argparse
import compileall
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from tabulate import tabulate

from tir_passes.cascader.objective import Objective
from tir_passes.hardware.accelerator import Region
from tir_passes.hardware.system import System, load_system
from tir_passes.hardware.timing import KERNEL_OVERHEAD
from tir_passes.support.errors import Refusal
from tvm_npu.backend.compilation import Compilation
from tvm_npu.backend.options import CompileOptions
from tvm_npu.backend.pipeline import compile_model
from tvm_npu.frontends import read_graph
from tvm_npu.reference import run_reference
from tvm_npu.runtime.executor import ProgramRunner, generate_random_inputs
from tvm_npu.runtime.program import NpuStep
from tvm_npu.simulator import RawNetwork, estimate_performance


class Cost(NamedTuple):
    sram_bytes: int
    cycles: int
    flash_bytes: int


@dataclass
class BenchmarkResult:
    name: str
    vela_performance: Cost
    vela_size: Cost
    vela_seconds: float
    costs: dict[str, Cost]
    seconds: float | None
    front: list[Cost]


class Comparison(NamedTuple):
    make_objective: Callable[[Cost, Cost], Objective]  # Takes the costs of Vela's Performance and Size schedules.
    measure: str
    baseline: str


COMPARISONS = {
    "least SRAM": Comparison(lambda fast, small: Objective(minimize_sram=True), "sram_bytes", "vela_size"),
    "SRAM in Performance's cycles": Comparison(
        lambda fast, small: Objective("Size", None, fast.cycles), "sram_bytes", "vela_performance"
    ),
    "cycles in Performance's SRAM": Comparison(
        lambda fast, small: Objective(sram_budget=fast.sram_bytes), "cycles", "vela_performance"
    ),
    "cycles in Size's SRAM": Comparison(
        lambda fast, small: Objective(sram_budget=small.sram_bytes), "cycles", "vela_size"
    ),
    "SRAM of Performance": Comparison(lambda fast, small: Objective(), "sram_bytes", "vela_performance"),
    "cycles of Performance": Comparison(lambda fast, small: Objective(), "cycles", "vela_performance"),
    "SRAM of Size": Comparison(lambda fast, small: Objective("Size"), "sram_bytes", "vela_size"),
    "cycles of Size": Comparison(lambda fast, small: Objective("Size"), "cycles", "vela_size"),
}
FLASH_COMPARISON = "cycles in Performance's SRAM"


def strip_float_io(model: Path, directory: Path) -> Path:
    network = schema.ModelT.InitFromPackedBuf(model.read_bytes(), 0)
    graph = network.subgraphs[0]
    inputs, outputs, retained = list(graph.inputs), list(graph.outputs), []
    for op in graph.operators:
        code = network.operatorCodes[op.opcodeIndex]
        builtin = max(code.builtinCode, code.deprecatedBuiltinCode)
        from_float = len(op.inputs) == 1 and graph.tensors[op.inputs[0]].type == schema.TensorType.FLOAT32
        if builtin == schema.BuiltinOperator.QUANTIZE and from_float and op.inputs[0] in inputs:
            inputs[inputs.index(op.inputs[0])] = op.outputs[0]
        elif builtin == schema.BuiltinOperator.DEQUANTIZE and op.outputs[0] in outputs:
            outputs[outputs.index(op.outputs[0])] = op.inputs[0]
        else:
            retained.append(op)
    if len(retained) == len(graph.operators):
        return model
    graph.inputs, graph.outputs, graph.operators, network.signatureDefs = inputs, outputs, retained, None
    builder = flatbuffers.Builder()
    builder.Finish(network.Pack(builder), file_identifier=b"TFL3")
    (directory / model.name).write_bytes(builder.Output())
    return directory / model.name


def run_compiler(module: Sequence[str], model: Path, system: System, output_directory: Path, *flags: str) -> float:
    """Run a compiler as a subprocess, and return its wall time in seconds."""
    target = ["--config", "Arm/vela.ini", "--accelerator-config", system.architecture.name]
    target += ["--system-config", system.system_config, "--memory-mode", system.memory_mode]
    command = [
        sys.executable,
        "-m",
        *module,
        str(model.resolve()),
        *target,
        "--output-dir",
        str(output_directory),
        *flags,
    ]
    start = time.perf_counter()
    subprocess.run(command, capture_output=True, check=True)
    return time.perf_counter() - start


def benchmark_vela(
    model: Path, system: System, optimise: str, work_directory: Path, overhead: int
) -> tuple[Cost, float]:
    output_directory = (
        work_directory
        / f"{system.architecture.name}-{system.system_config}-{system.memory_mode}-{optimise}"
        / model.stem
    )
    timing_path = output_directory / "seconds.json"
    if not timing_path.exists():
        seconds = run_compiler(
            ["ethosu.vela"], model, system, output_directory, "--output-format", "raw", "--optimise", optimise
        )
        timing_path.write_text(json.dumps(seconds))
    raw = RawNetwork.load(next(output_directory.glob("*.npz")))
    estimate = estimate_performance(raw.payload, system, overhead)
    spans = [t.span for t in (*raw.inputs, *raw.outputs, *raw.variables) if t.span]
    ends = [
        estimate.region_extents.get(system.sram_region, 0),
        *(s.end for s in spans if s.region == system.sram_region),
    ]
    flash = len(raw.payload) + len(raw.constants)
    sram = max(ends) + (flash if system.has_constants_in_sram else 0)
    return Cost(sram, estimate.cycles, flash), json.loads(timing_path.read_text())


def compute_cost(compilation: Compilation, overhead: int) -> Cost:
    program = compilation.program
    payloads = [step.payload for step in program.steps if isinstance(step, NpuStep)]
    estimates = (
        compilation.performance_estimates
        if overhead == KERNEL_OVERHEAD
        else [estimate_performance(p, program.system, overhead) for p in payloads]
    )
    assert all(estimate.region_extents.get(Region.ARENA, 0) <= program.arena_bytes for estimate in estimates)
    return Cost(program.sram_bytes, sum(estimate.cycles for estimate in estimates), program.flash_bytes)


def check_exact(model: Path, compilations: Sequence[Compilation]) -> None:
    inputs = generate_random_inputs(compilations[0].partition.graph.inputs, runs=1, seed=0)
    [expected] = run_reference(model.read_bytes(), inputs)
    for compilation in compilations:
        outputs = ProgramRunner(compilation.program, compilation.plan).run(*inputs[0])
        if not all(map(np.array_equal, outputs, expected.outputs, strict=True)):
            sys.exit(f"{model.stem} differs from the reference in {compilation.program.sram_bytes} bytes of SRAM")


def benchmark_model(source: Path, system: System, work_directory: Path, args: argparse.Namespace) -> BenchmarkResult:
    model = strip_float_io(source, work_directory)
    vela_performance, vela_seconds = benchmark_vela(model, system, "Performance", work_directory, args.kernel_overhead)
    vela_size, _ = benchmark_vela(model, system, "Size", work_directory, args.kernel_overhead)
    min_sram_compilation = compile_model(read_graph(model), CompileOptions(system, Objective(minimize_sram=True)))
    compilations = {}
    for name, comparison in COMPARISONS.items():
        try:
            compilations[name] = min_sram_compilation.rebuild_for_objective(
                comparison.make_objective(vela_performance, vela_size)
            )
        except Refusal:
            print(f"{model.stem}: no plan meets the budget for {name!r}; the nearest is shown", file=sys.stderr)
            compilations[name] = (
                min_sram_compilation.rebuild_for_objective(Objective(sram_budget=sys.maxsize))
                if comparison.measure == "sram_bytes"
                else min_sram_compilation
            )
    points = (
        [min_sram_compilation.rebuild_with_plan(plan) for plan in min_sram_compilation.front.compute_plans()]
        if args.plot
        else []
    )
    if args.verify:
        check_exact(model, [*compilations.values(), *points])
    seconds = run_compiler(["tvm_npu", "compile"], model, system, work_directory / "ours") if args.time else None
    front = [compute_cost(point, args.kernel_overhead) for point in points]
    costs = {name: compute_cost(compilation, args.kernel_overhead) for name, compilation in compilations.items()}
    return BenchmarkResult(model.stem, vela_performance, vela_size, vela_seconds, costs, seconds, front)


def format_table(results: Sequence[BenchmarkResult]) -> str:
    columns: dict[str, list[str]] = {"Model": [*(r.name for r in results), "**Vela / ours, geomean**"]}

    def add_column(title: str, pairs: Sequence[tuple[float, float]], unit: int = 1024) -> None:
        cells = [f"{vela_value / unit:,.1f} / {value / unit:,.1f}" for vela_value, value in pairs]
        # If the arena is in DRAM, the minimum SRAM is 0 and the ratio is undefined.
        ratios = [vela_value / value for vela_value, value in pairs if vela_value and value]
        columns[title] = [*cells, f"**{statistics.geometric_mean(ratios):.3f}x**" if len(ratios) == len(pairs) else ""]

    for name, (_, metric, baseline) in COMPARISONS.items():
        pairs = [(getattr(getattr(r, baseline), metric), getattr(r.costs[name], metric)) for r in results]
        label, unit = ("KiB", 1024) if metric == "sram_bytes" else ("thousands", 1000)
        add_column(f"{name[0].upper()}{name[1:]} ({label})", pairs, unit)
    add_column(
        "Flash in Performance's SRAM (KiB)",
        [(r.vela_performance.flash_bytes, r.costs[FLASH_COMPARISON].flash_bytes) for r in results],
    )
    if timed := [(r.vela_seconds, r.seconds) for r in results if r.seconds]:
        add_column("Compile time (s)", timed, unit=1)
    return tabulate(columns, "keys", "pipe", colalign=["left", *["right"] * (len(columns) - 1)])


def plot_fronts(results: Sequence[BenchmarkResult], path: Path) -> None:
    from matplotlib import pyplot

    column_count = min(5, len(results))
    row_count = -(-len(results) // column_count)
    figure, subplots = pyplot.subplots(
        row_count, column_count, figsize=(3 * column_count, 2.5 * row_count), squeeze=False, layout="constrained"
    )
    for axes, result in zip(subplots.flat, results, strict=False):
        sram, cycles, _ = np.array(result.front).T
        axes.step(sram / 1024, cycles / 1000, ".-", where="post", label="tvm-npu")
        for name, cost, marker in (("Performance", result.vela_performance, "s"), ("Size", result.vela_size, "^")):
            axes.plot(cost.sram_bytes / 1024, cost.cycles / 1000, marker, label=f"Vela {name}")
        axes.set(title=result.name, xlim=(0, None), ylim=(0, 1.6 * result.vela_size.cycles / 1000))
    figure.supxlabel("SRAM (KiB)")
    figure.supylabel("Estimated cycles (thousands)")
    subplots.flat[0].legend()
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, help="a directory of .tflite files")
    parser.add_argument("--only", type=Path, help="a file with the names of the models to take")
    parser.add_argument("--accelerator-config", default="ethos-u55-128")
    parser.add_argument("--system-config", default="Ethos_U55_High_End_Embedded")
    parser.add_argument("--memory-mode", default="Shared_Sram")
    parser.add_argument("--kernel-overhead", type=int, default=KERNEL_OVERHEAD, help="fixed cycles of each kernel")
    parser.add_argument("--keep", type=Path, help="keep Vela's output here, and reuse what is already there")
    parser.add_argument("--verify", action="store_true", help="check the plans shown against the reference")
    parser.add_argument("--time", action=argparse.BooleanOptionalAction, default=True, help="time our command line")
    parser.add_argument("--plot", type=Path, help="draw our fronts with Vela's two points")
    args = parser.parse_args()
    system = load_system(args.accelerator_config, None, args.system_config, args.memory_mode)
    names = args.only.read_text().split() if args.only else None
    for package in ("tvm_npu", "relay_patterns", "tir_passes"):  # Precompile bytecode, as pip does for Vela.
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        work_directory = (args.keep or Path(scratch)).resolve()
        work_directory.mkdir(parents=True, exist_ok=True)
        for model in sorted(args.models.glob("*.tflite")):
            if names is None or model.stem in names:
                try:
                    results.append(benchmark_model(model, system, work_directory, args))
                except subprocess.CalledProcessError as error:
                    print(f"{model.stem}: left out, as {error.cmd[2]} cannot compile all of it", file=sys.stderr)
    if not results:
        sys.exit(f"{args.models} has no model that both compilers take.")
    print(f"Each cell is Vela / tvm-npu.\n\n{format_table(results)}")
    if args.verify:
        print(f"\nAll {sum(len(r.costs) + len(r.front) for r in results)} plans equal the reference, with no hazard.")
    if args.plot:
        plot_fronts(results, args.plot)


if __name__ == "__main__":
    main()
