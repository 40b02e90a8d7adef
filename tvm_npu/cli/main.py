"""The `tvm-npu` command. Slow imports are deferred until the arguments are parsed."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import tvm_npu
from tir_passes.cascader.objective import STRATEGIES, Objective
from tir_passes.hardware.boards import format_boards
from tir_passes.hardware.names import ACCELERATORS, DEFAULT_ACCELERATOR
from tvm_npu import deploy
from tvm_npu.cli import conformance, evaluate, explain
from tvm_npu.cli.command import ExitStatus, get_build_options, make_integer_parser
from tvm_npu.cli.process import VersionAction, run_action, run_main
from tvm_npu.support.files import check_file_stem, check_inputs_not_overwritten

if TYPE_CHECKING:
    from tir_passes.ir.views import Array
    from tvm_npu.api import Built
    from tvm_npu.deploy.tflite_build import TfliteBuild

PROGRAM = "tvm-npu"


def _build_with_inputs(args: argparse.Namespace) -> tuple[Built, list[list[Array]]]:
    """Validate the inputs before compiling, so that invalid inputs fail quickly."""
    from tvm_npu.backend.io_format import IOFormat
    from tvm_npu.cli.npz import read_graph_runs
    from tvm_npu.frontends import read_graph

    graph, runs = read_graph(args.model, args.signature), []
    if args.inputs:
        runs = read_graph_runs(args.inputs, IOFormat(args.nhwc, args.integer_io).apply_to_graph(graph), args.sequence)
    return tvm_npu.build(graph, args.accelerator_config, **get_build_options(args)), runs


def _handle_compile(args: argparse.Namespace) -> ExitStatus:
    from tvm_npu.backend.options import parse_options

    check_file_stem(args.name)
    options = parse_options(args.accelerator_config, **get_build_options(args))
    options.memory.check_output_format(args.output_format)
    deploy.check_self_test_format(args.output_format, args.self_test)
    built: Built | TfliteBuild
    if args.output_format == "tflite":  # Unlike `build`, this passes through the operators that have no kernel.
        from tvm_npu.deploy.tflite_build import compile_file

        built = compile_file(args.model, options)
        paths = deploy.write_model(built, args.output_dir, args.output_format, args.name)
    else:
        built = tvm_npu.build(args.model, args.accelerator_config, **get_build_options(args))
        paths = built.export(args.output_dir, args.output_format, args.name, self_test=args.self_test)
    paths.append(args.output_dir / deploy.get_report_file_name(args.name))
    print(built)
    print(f"Wrote {', '.join(str(path.relative_to(args.output_dir)) for path in paths)} to {args.output_dir}")
    return ExitStatus.SUCCESS


def _handle_run(args: argparse.Namespace) -> ExitStatus:
    from tvm_npu.cli import compiled, npz
    from tvm_npu.precompiled import find_precompiled_model

    check_inputs_not_overwritten([args.model, args.inputs], [args.outputs])
    if precompiled := find_precompiled_model(args.model):
        return compiled.run_precompiled(args, precompiled)
    built, runs = _build_with_inputs(args)
    npz.write_runs(args.outputs, [built.run(*inputs) for inputs in runs], args.sequence)
    print(built)
    print(f"Simulated {len(runs)} run(s), and wrote {len(built.graph.outputs)} array(s) to {args.outputs}")
    return ExitStatus.SUCCESS


def _handle_verify(args: argparse.Namespace) -> ExitStatus:
    from tvm_npu.cli.compiled import verify_compiled_file
    from tvm_npu.deploy.qemu import get_compiler_command, require_tools
    from tvm_npu.verification import verify

    if args.compiled:
        return verify_compiled_file(args)
    if args.on == "qemu":
        require_tools()
        get_compiler_command(args.compiler)  # Refuses a missing compiler before the model is compiled.
    built, runs = _build_with_inputs(args)
    result = verify(built, args.model, runs, args.runs, args.seed, on_qemu=args.on == "qemu", compiler=args.compiler)
    print(built)
    print(result)
    return ExitStatus.SUCCESS if result.is_exact else ExitStatus.MISMATCH


def _handle_boards(_: argparse.Namespace) -> ExitStatus:
    print(format_boards())
    return ExitStatus.SUCCESS


def _add_system_arguments(add_argument: Callable[..., object]) -> None:
    add_argument("--board", metavar="NAME", help="the defaults of a board for these flags; `tvm-npu boards` lists them")
    add_argument(
        "--accelerator-config",
        metavar="NPU",
        help=f"{', '.join(ACCELERATORS)} (default: {DEFAULT_ACCELERATOR})",
    )
    add_argument(
        "--config", action="append", metavar="VELA_INI", help="an .ini in Vela's format; repeatable (default: Arm's)"
    )
    add_argument("--system-config", metavar="NAME", help="a System_Config section of the .ini")
    add_argument(
        "--memory-mode", metavar="NAME", help="a Memory_Mode section (default: Shared_Sram, or Dedicated_Sram on U65)"
    )


def _add_target_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("target").add_argument
    _add_system_arguments(add_argument)
    add_argument(
        "--optimise",
        "--optimize",
        type=str.capitalize,
        choices=STRATEGIES,
        default=Objective.optimise,
        help="the fewest cycles (default) or the least SRAM in the budgets; with none, a balance leaning that way",
    )
    add_argument(
        "--sram-budget",
        "--arena-cache-size",
        metavar="BYTES",
        help="the most SRAM to use in all, such as 256KiB, or min",
    )
    add_argument("--cycle-budget", metavar="CYCLES", help="the most estimated NPU cycles, such as 2.5M")
    add_argument("--flash-budget", metavar="BYTES", help="the most flash for constants and command streams")
    add_argument = parser.add_argument_group("inputs and outputs").add_argument
    add_argument("--nhwc", action="store_true", help="take and give the model's NCHW tensors as NHWC")
    add_argument(
        "--integer-io", action="store_true", help="take and give quantized tensors in place of the model's floats"
    )
    add_argument = parser.add_argument_group("memory, for the c and mlf formats").add_argument
    add_argument(
        "--streamed-input", action="store_true", help="request the input from a callback, a few rows at a time"
    )
    add_argument(
        "--external-inputs", action="store_true", help="read the inputs in the caller's buffers, not the arena"
    )
    add_argument(
        "--resident-weights", action="store_true", help="keep weights in the rest of the SRAM budget between inferences"
    )


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        description=tvm_npu.__doc__,
        epilog="Exit status: 0 done, 1 verify found a difference, 2 refused.",
    )
    parser.add_argument("--version", action=VersionAction, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        name: str, action: Callable[[argparse.Namespace], ExitStatus], summary: str, model_count: str | None = None
    ) -> Callable[..., object]:
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        subparser.set_defaults(action=action)
        subparser.add_argument("model", type=Path, nargs=model_count, metavar="MODEL", help="a quantized model file")
        subparser.add_argument(
            "--signature", metavar="NAME", help="the TFLite signature (default: serving_default, or the only one)"
        )
        _add_target_arguments(subparser)
        return subparser.add_argument

    add_argument = add_command("compile", _handle_compile, "compile a model for firmware")
    add_argument("--output-dir", type=Path, default=Path("output"), metavar="DIR", help="(default: %(default)s)")
    add_argument(
        "--output-format", choices=deploy.FORMATS, default=deploy.DEFAULT_FORMAT, help="(default: %(default)s)"
    )
    add_argument("--name", default="default", help="for the files and the C symbols (default: %(default)s)")
    add_argument(
        "--self-test", action="store_true", help="add a C function that checks and times the model on the board"
    )

    sequence_help = "each array has an extra first axis of consecutive runs, between which state carries over"
    add_argument = add_command("run", _handle_run, "run a model on the simulator; also takes a compiled model")
    add_argument(
        "--inputs", type=Path, required=True, metavar="IN.npz", help="one array for each input, by name or in order"
    )
    add_argument(
        "--outputs", type=Path, required=True, metavar="OUT.npz", help="gets arr_0, arr_1, ... in the model's order"
    )
    add_argument("--sequence", action="store_true", help=sequence_help)

    add_argument = add_command("verify", _handle_verify, "compare the simulator's results with the reference kernels'")
    add_argument("--compiled", type=Path, metavar="FILE", help="check this .tflite or raw file, from Vela or tvm-npu")
    add_argument("--inputs", type=Path, metavar="IN.npz", help="your own inputs, in place of random ones")
    add_argument("--sequence", action="store_true", help=sequence_help)
    add_argument(
        "--on",
        choices=("host", "qemu"),
        default="host",
        help="qemu runs the generated C on an emulated Cortex-M55, with the NPU still simulated (default: %(default)s)",
    )
    add_argument("--compiler", choices=("gcc", "clang"), default="gcc", help="for --on qemu (default: %(default)s)")
    add_argument(
        "--runs",
        type=make_integer_parser(1),
        metavar="N",
        help="how many runs (default: 4, or 20 for a model with state)",
    )
    add_argument("--seed", type=make_integer_parser(0), default=0, help="for the random inputs (default: %(default)s)")

    explain.add_arguments(add_command("explain", explain.handle_command, explain.SUMMARY, model_count="?"))
    evaluate.add_arguments(add_command("evaluate", evaluate.handle_command, evaluate.SUMMARY))
    subparser = commands.add_parser("conformance", help=conformance.SUMMARY)
    subparser.set_defaults(action=conformance.handle_command)
    conformance.add_arguments(subparser.add_argument)
    _add_system_arguments(subparser.add_argument_group("target").add_argument)
    commands.add_parser("boards", help="list the presets of --board").set_defaults(action=_handle_boards)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    return run_action(PROGRAM, lambda: args.action(args))


def run_process() -> NoReturn:
    run_main(PROGRAM, main)
