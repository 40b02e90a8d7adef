"""`tvm-npu explain`: what runs where, why, and at what estimated or measured cost."""

import argparse
from collections.abc import Callable
from pathlib import Path

import tvm_npu
from tir_passes.support.errors import Refusal
from tvm_npu.cli.command import ExitStatus, get_build_options
from tvm_npu.support.files import check_inputs_not_overwritten, check_replaceable

SUMMARY = "show what runs where, why, and at what cost; also takes a compiled model"


def add_arguments(add_argument: Callable[..., object]) -> None:
    add_argument("--html", type=Path, metavar="FILE", help="also write it as one page, with pictures")
    add_argument("--json", type=Path, metavar="FILE", help="also write its values as JSON")
    add_argument(
        "--layer", metavar="LAYER", help="show one layer, by its number or name, from its TE down to its commands"
    )
    add_argument("--disassemble", action="store_true", help="also print every command")
    add_argument(
        "--measured",
        type=Path,
        metavar="LOG",
        help="show the cycles in the console output of a self-test or conformance firmware; MODEL is then optional",
    )


def handle_command(args: argparse.Namespace) -> ExitStatus:
    from tvm_npu.explore.measurement import Measurement
    from tvm_npu.explore.views import View, is_saved_view

    targets = [path for path in (args.html, args.json) if path]
    check_inputs_not_overwritten([args.model, args.measured], targets)
    if len({path.resolve() for path in targets}) < len(targets):
        raise Refusal(f"--html and --json both name {args.json}. Give each its own file.")
    for path in targets:
        check_replaceable(path, is_saved_view)
    if not args.model and (not args.measured or args.layer or args.disassemble):
        raise Refusal("There is no MODEL to explain. Give one, or only --measured LOG.")
    if args.measured and args.layer:
        raise Refusal("A board measures whole command streams, not layers. Omit --layer or --measured.")
    view: View | None = Measurement(args.measured) if args.measured else None  # Refuses a bad log before compiling.
    if args.model:
        explanation = tvm_npu.explain(args.model, args.accelerator_config, **get_build_options(args))
        if args.measured:
            explanation.add_measurement(args.measured)
        view = explanation if args.layer is None else explanation.layer(args.layer)
    assert view is not None
    if args.html:
        view.save(args.html)
    if args.json:
        view.save_json(args.json)
    view.print_to_console()
    if args.disassemble:
        print(explanation.format_disassembly())
    if targets:
        print(f"\nWrote {' and '.join(map(str, targets))}")
    return ExitStatus.SUCCESS
