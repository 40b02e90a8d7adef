"""`tvm-npu conformance`: firmware that checks the compiler's assumptions about an NPU."""

import argparse
from collections.abc import Callable
from pathlib import Path

from tvm_npu.cli.command import ExitStatus

SUMMARY = "write firmware that checks, on your board, each NPU behaviour that the compiler relies on"


def add_arguments(add_argument: Callable[..., object]) -> None:
    add_argument("--output-dir", type=Path, default=Path("conformance"), metavar="DIR", help="(default: %(default)s)")


def handle_command(args: argparse.Namespace) -> ExitStatus:
    from tvm_npu.backend.options import parse_options
    from tvm_npu.conformance import build_conformance_program
    from tvm_npu.precompiled import SYSTEM_OPTIONS

    system = parse_options(args.accelerator_config, **{key: getattr(args, key) for key in SYSTEM_OPTIONS}).system
    conformance = build_conformance_program(system)
    paths, program = conformance.export(args.output_dir), conformance.program
    assumption_count, ram_bytes = len(conformance.assumptions), program.arena_bytes + program.cache_bytes
    behaviour_count = len(program.steps) - 2 * assumption_count
    print(
        f"{system.architecture.name}, {system.system_config}, {system.memory_mode}\n"
        f"  {behaviour_count} behaviours, and {assumption_count} assumptions of the cost model\n"
        f"  {ram_bytes:,} bytes of RAM, and {program.flash_bytes:,} of streams and constants\n"
        f"Wrote {', '.join(str(path.relative_to(args.output_dir)) for path in paths)} to {args.output_dir}"
    )
    return ExitStatus.SUCCESS
