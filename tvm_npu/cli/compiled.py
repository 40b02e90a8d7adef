"""`tvm-npu run` and `tvm-npu verify --compiled`, for a model that Vela or tvm-npu has already compiled."""

import argparse

from tir_passes.support.errors import Refusal
from tvm_npu.backend.io_format import IOFormat
from tvm_npu.cli import npz
from tvm_npu.cli.command import ExitStatus, get_build_options
from tvm_npu.frontends import read_graph
from tvm_npu.precompiled import check_options, read_precompiled_model
from tvm_npu.precompiled.model import PrecompiledModel


def run_precompiled(args: argparse.Namespace, model: PrecompiledModel) -> ExitStatus:
    check_options(args.model, get_build_options(args))
    runs = [model.check_inputs(inputs) for inputs in npz.read_runs(args.inputs, model.input_names, args.sequence)]
    results = [model.run_inference(inputs).outputs for inputs in runs]
    npz.write_runs(args.outputs, results, args.sequence)
    types = ", ".join(f"{array.dtype.name}{list(array.shape)}" for array in results[0])
    print(f"Simulated {len(runs)} run(s) on {model.accelerator_name}, and wrote {types} to {args.outputs}")
    return ExitStatus.SUCCESS


def verify_compiled_file(args: argparse.Namespace) -> ExitStatus:
    from tvm_npu.precompiled_verification import verify_precompiled
    from tvm_npu.verification import SourceModel

    if args.on == "qemu":
        raise Refusal("--on qemu runs generated C, which --compiled does not have. Omit one of the two.")
    compiled = read_precompiled_model(args.compiled)
    check_options(args.compiled, get_build_options(args) | dict.fromkeys(("signature", "nhwc", "integer_io")))
    io_format = IOFormat(args.nhwc, args.integer_io)
    graph = io_format.apply_to_graph(read_graph(args.model, args.signature))
    runs = npz.read_graph_runs(args.inputs, graph, args.sequence) if args.inputs else None
    result = verify_precompiled(compiled, SourceModel(args.model, graph, io_format), runs, args.runs, args.seed)
    print(
        f"{args.compiled}: {len(compiled.payloads)} command stream(s) for {compiled.accelerator_name}, "
        f"and {len(compiled.cpu_ops)} CPU operator(s)\n{result}"
    )
    return ExitStatus.SUCCESS if result.is_exact else ExitStatus.MISMATCH
