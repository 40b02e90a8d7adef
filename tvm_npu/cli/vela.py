"""The `tvm-npu-vela` command: Vela 5.3's arguments and files over tvm-npu's pipeline. Slow imports are deferred."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from tir_passes.cascader.objective import STRATEGIES, Objective
from tir_passes.hardware.accelerator import ALIGNMENT
from tir_passes.hardware.config_files import ConfigFiles, list_installed_files
from tir_passes.hardware.names import DEFAULT_ACCELERATOR
from tir_passes.hardware.registry import ARCHITECTURES
from tir_passes.hardware.system import VELA_DEFAULT, load_system
from tir_passes.support.errors import Refusal
from tvm_npu.cli import process
from tvm_npu.cli.command import ExitStatus, make_integer_parser
from tvm_npu.support.files import check_file_stem, check_inputs_not_overwritten, write_files

if TYPE_CHECKING:
    from tvm_npu.backend.options import CompileOptions
    from tvm_npu.cli.vela_summary import OperatorEntry
    from tvm_npu.deploy.tflite_build import TfliteBuild

PROGRAM = "tvm-npu-vela"
_SOFTMAX_EXP_RANGE = 10.0  # The range of the reference kernels' int16 softmax.
# These tune or trace Vela's internals, and change neither the results nor the runtime interface.
_IGNORED_SWITCHES = (
    *("--timing", "--force-symmetric-int-weights", "--show-subgraph-io-summary"),
    *("--debug-force-legacy-core", "--debug-force-regor"),
    *(f"--disable-{feature}" for feature in ("chaining", "fwd", "cascading", "buffering", "ifm-reuse")),
    *(f"--verbose-{topic}" for topic in ("config", "graph", "quantization", "packing", "schedule", "allocation")),
    *(f"--verbose-{topic}" for topic in ("tensor-purpose", "tensor-format", "operators", "progress")),
    *(f"--verbose-{level}-command-stream" for level in ("high-level", "register")),
)
_IGNORED_INTEGERS = ("--max-block-dependency", "--recursion-limit", "--hillclimb-max-iterations")


def _parse_alignment(text: str) -> int:
    if not text.isdecimal() or int(text) < ALIGNMENT or int(text).bit_count() != 1:
        raise argparse.ArgumentTypeError(f"must be a power of two, and at least {ALIGNMENT}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        description="Compile a network for an Ethos-U with tvm-npu, with the arguments and the output files of Vela.",
        epilog="For Vela's other flags, see docs/from-vela.md. Exit status: 0 done, 2 refused.",
    )
    add_argument, default = parser.add_argument, "(default: %(default)s)"
    add_argument("network", type=Path, nargs="?", metavar="NETWORK", help="a .tflite or .tosa file")
    add_argument("--version", action=process.VersionAction, nargs=0, help="show the version of tvm-npu and exit")
    add_argument("--list-config-files", action="store_true", help="list the installed .ini files and exit")
    add_argument("--list-configs", metavar="INI", help="list the sections of an .ini file and exit")
    add_argument("--output-dir", type=Path, default=Path("output"), metavar="DIR", help=default)
    add_argument("--output-format", choices=("tflite", "raw"), default="tflite", help=default)
    accelerators = f"{', '.join(ARCHITECTURES)} {default}"
    add_argument("--accelerator-config", default=DEFAULT_ACCELERATOR, metavar="NPU", help=accelerators)
    add_argument("--config", action="append", metavar="INI", help="a configuration file; repeatable")
    add_argument("--system-config", default=VELA_DEFAULT, metavar="NAME", help=default)
    add_argument("--memory-mode", default=VELA_DEFAULT, metavar="NAME", help=default)
    add_argument("--optimise", choices=STRATEGIES, default=Objective.optimise, help=default)
    add_argument(
        "--arena-cache-size",
        type=make_integer_parser(0),
        metavar="BYTES",
        help="a target for an arena in SRAM, or the limit of the cache for one in DRAM",
    )
    add_argument(
        "--cpu-tensor-alignment",
        type=_parse_alignment,
        default=ALIGNMENT,
        metavar="BYTES",
        help=f"for inputs, outputs and the tensors of CPU operators {default}",
    )
    add_argument("--ignore-ops", action="append", metavar="OP[,OP...]", help="TFLite builtins to leave on the CPU")
    for flag, summary in {
        "--show-cpu-operations": "list the operators, with the reason for each that is on the CPU",
        "--verbose-performance": "print the estimates of each layer, and write them to NETWORK_per-layer.csv",
        "--verbose-weights": "print the size of the weights",
        "--verbose-cycle-estimate": "print the estimated cycles",
        "--verbose-all": "the three --verbose flags above",
    }.items():
        add_argument(flag, action="store_true", help=summary)

    checked_switches = ("--enable-debug-db", "--supported-ops-report", "--api-version", "--separate-io-regions")
    for flag in (*_IGNORED_SWITCHES, *checked_switches, "--separate-persistent-region"):
        add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    for flag in _IGNORED_INTEGERS:
        add_argument(flag, type=int, help=argparse.SUPPRESS)
    add_argument("--tensor-allocator", choices=("LinearAlloc", "Greedy", "HillClimb"), help=argparse.SUPPRESS)
    add_argument("--cop-format", choices=("COP1", "COP2"), default="COP1", help=argparse.SUPPRESS)
    add_argument(
        "--experimental-softmax-int16-neg-exp-range", type=float, default=_SOFTMAX_EXP_RANGE, help=argparse.SUPPRESS
    )
    return parser


def _print_warning(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def _check_flags(args: argparse.Namespace) -> None:
    exp_range = args.experimental_softmax_int16_neg_exp_range
    for is_set, flag, cause in (
        (args.supported_ops_report, "--supported-ops-report", "it describes Vela. See docs/operators.md"),
        (args.api_version, "--api-version", "it describes Vela's Python API. Use --version"),
        (args.separate_io_regions, "--separate-io-regions", "inputs and outputs are always in the arena. Omit it"),
        (args.cop_format != "COP1", "--cop-format COP2", "the driver payload is always COP1. Omit it"),
        (
            args.separate_persistent_region and args.output_format != "raw",
            "--separate-persistent-region",
            "a .tflite file keeps its state in the interpreter's variables. Omit it",
        ),
        (
            exp_range != _SOFTMAX_EXP_RANGE,
            f"--experimental-softmax-int16-neg-exp-range {exp_range:g}",
            f"only {_SOFTMAX_EXP_RANGE:g} gives the results of the reference kernels. Omit it",
        ),
    ):
        if is_set:
            raise Refusal(f"{flag} is not supported: {cause}.")
    if args.enable_debug_db:
        _print_warning("--enable-debug-db writes no _debug.xml. `tvm-npu explain --disassemble` lists the commands.")


def _make_options(args: argparse.Namespace) -> tuple[CompileOptions, int | None]:
    """Return the options, and the `arena_cache_size` in force. It is a hard limit only for a cache."""
    from tvm_npu.backend.options import CompileOptions

    system = load_system(
        args.accelerator_config, args.config, args.system_config, args.memory_mode, report_problem=_print_warning
    )
    limit = system.sram_limit if args.arena_cache_size is None else args.arena_cache_size
    system = replace(system, sram_limit=limit if system.has_cache else None, tensor_alignment=args.cpu_tensor_alignment)
    return CompileOptions(system, Objective(args.optimise)), limit


def _parse_ignored_codes(lists: Sequence[str]) -> set[str]:
    """Vela accepts any case, and `ARGMAX` for `ARG_MAX`."""
    from tvm_npu.frontends.tflite.file import BUILTINS

    codes = {code.replace("_", ""): code for code in BUILTINS.values()}
    names = {name: name.strip().upper().replace("_", "") for text in lists for name in text.split(",") if name}
    if unknown := [name for name, key in names.items() if key not in codes]:
        _print_warning(f"--ignore-ops lists {', '.join(unknown)}, but TFLite has no such builtin operator.")
    return {codes[key] for key in names.values() if key in codes}


def _compile_within_target(
    compile_model: Callable[[CompileOptions], TfliteBuild], options: CompileOptions, target_bytes: int | None
) -> TfliteBuild:
    """`target_bytes` covers the arenas of all subgraphs, whereas a soft limit covers one arena and its constants."""

    def compile_with(**settings: Any) -> TfliteBuild:
        return compile_model(replace(options, objective=replace(options.objective, **settings)))

    if target_bytes is None or options.system.has_cache:
        return compile_model(options)
    has_constants = options.system.has_constants_in_sram
    build = compile_with(soft_sram_limit=None if has_constants else target_bytes)
    if build.arena_bytes > target_bytes and has_constants:
        build = compile_with(soft_sram_limit=target_bytes + build.report["flash_bytes"])
    if build.arena_bytes > target_bytes and (has_constants or len(build.compiled) > 1):
        build = compile_with(minimize_sram=True)
    if build.arena_bytes > target_bytes:
        _print_warning(
            f"The arena takes {build.arena_bytes:,} bytes, which exceeds the arena cache size of {target_bytes:,}. "
            "This is the smallest schedule. Reserve that much SRAM, or shrink the model."
        )
    return build


def _compile_network(
    args: argparse.Namespace, options: CompileOptions, limit: int | None
) -> tuple[TfliteBuild | None, dict[str, bytes], list[OperatorEntry]]:
    """Return the build, its model file, and the operators of the subgraphs that are written unchanged."""
    from tvm_npu.backend.build import Build
    from tvm_npu.backend.pipeline import compile_model
    from tvm_npu.cli.vela_summary import list_copied_operators
    from tvm_npu.deploy import raw, tflite
    from tvm_npu.deploy.tflite_build import TfliteBuild, compile_file
    from tvm_npu.frontends import TFLITE, read_file, read_graph, select_importer
    from tvm_npu.frontends.tflite.file import parse_model
    from tvm_npu.frontends.tflite.validation import NothingToOffload

    data, name, is_raw = read_file(args.network), f"{args.network.stem}_vela", args.output_format == "raw"
    ignored_codes = _parse_ignored_codes(args.ignore_ops or ())

    def compile_for_format(options: CompileOptions) -> TfliteBuild:
        if is_raw and select_importer(args.network, data) is not TFLITE:
            return TfliteBuild.from_build(Build(compile_model(read_graph(args.network), options)))
        return compile_file(args.network, options, ignored_codes)

    try:
        build = _compile_within_target(compile_for_format, options, limit)
    except NothingToOffload as refusal:
        if is_raw:
            raise
        _print_warning(f"{refusal}\nThe output is an unchanged copy.")
        model = parse_model(data)
        return None, {f"{name}.tflite": data}, list_copied_operators(model, range(len(model.subgraphs)))
    if not is_raw:
        return build, tflite.generate_files(build, name), list_copied_operators(build.source, sorted(build.copied))
    if len(build.compiled) > 1 or build.copied:
        raise Refusal(
            f"{args.network} has several subgraphs, but the raw format holds one. Use --output-format tflite."
        )
    [subgraph] = build.compiled.values()
    if args.separate_persistent_region and subgraph.built.program.states:
        raise Refusal("--separate-persistent-region is not supported: the state lies in the scratch region. Omit it.")
    return build, raw.generate_files(subgraph.built, name), []


def _handle_network(args: argparse.Namespace) -> None:
    from tvm_npu.cli import vela_summary

    (options, limit), stem = _make_options(args), args.network.stem
    summary_name = f"{stem}_summary_{options.system.system_config}"
    check_file_stem(summary_name)
    build, files, copied = _compile_network(args, options, limit)
    operators = vela_summary.list_operators(build, copied)
    summary = vela_summary.make_summary(stem, options.system, limit, build, len(operators))
    files[f"{summary_name}.csv"] = vela_summary.format_csv(list(summary), [summary])
    if has_layer_table := args.verbose_performance or args.verbose_all:
        layers = vela_summary.make_layer_rows(build, copied)
        files[f"{stem}_per-layer.csv"] = vela_summary.format_csv(vela_summary.LAYER_COLUMNS, layers)
    check_inputs_not_overwritten([args.network, *map(Path, args.config or ())], (args.output_dir / x for x in files))
    write_files(args.output_dir, files, lambda _: True)  # These names are Vela's, whose files have no mark of ours.
    if has_layer_table:
        print(vela_summary.format_layer_rows(layers))
    show_weights, show_cycles = (
        args.verbose_all or flag for flag in (args.verbose_weights, args.verbose_cycle_estimate)
    )
    print(vela_summary.format_summary(summary, operators, args.show_cpu_operations, show_weights, show_cycles))


def _run_action(args: argparse.Namespace) -> ExitStatus:
    _check_flags(args)
    if args.list_config_files:
        print("Available config files:", *list_installed_files(), sep="\n")
    elif args.list_configs:
        sections = ConfigFiles(args.list_configs).parser.sections()
        print(f"Configurations defined in {args.list_configs}:", *sections, sep="\n   ")
    elif args.network is None:
        raise Refusal("The argument NETWORK is required. Give the path of a .tflite or .tosa file.")
    else:
        _handle_network(args)
    return ExitStatus.SUCCESS


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0, or raise `SystemExit`: Vela's callers expect an exception, and would read stale files otherwise."""
    args = make_parser().parse_args(argv)
    if status := process.run_action(PROGRAM, lambda: _run_action(args)):
        sys.exit(status)
    return ExitStatus.SUCCESS


def run_process() -> NoReturn:
    process.run_main(PROGRAM, main)


if __name__ == "__main__":
    run_process()
