"""`tvm-npu evaluate`: the accuracy of the compiled model on the user's data."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import tvm_npu
from tir_passes.support.errors import Refusal
from tvm_npu.cli.command import ExitStatus, get_build_options, make_integer_parser
from tvm_npu.support.files import check_inputs_not_overwritten, check_replaceable

if TYPE_CHECKING:
    from relay_patterns.ir.graph import Graph
    from tvm_npu.evaluation.dataset import Dataset

SUMMARY = "measure the compiled model's accuracy on your data"
_DEFAULT_REFERENCE_SAMPLE_COUNT = 32  # The reference kernels are about ten times slower than the evaluation.


def add_arguments(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--inputs",
        type=Path,
        required=True,
        metavar="IN.npz|DIR",
        help="arrays with an extra first axis of samples, or a directory with one subdirectory for each class",
    )
    add_argument("--labels", type=Path, metavar="LABELS.npy", help="a class index or one-hot vector for each sample")
    add_argument("--float-model", type=Path, metavar="FILE", help="the .tflite or .onnx model before quantization")
    add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    add_argument(
        "--reference-samples",
        type=lambda text: sys.maxsize if text == "all" else make_integer_parser(1)(text),
        default=_DEFAULT_REFERENCE_SAMPLE_COUNT,
        metavar="N|all",
        help="how many samples to compare with the reference and, by layer, the float model (default: %(default)s)",
    )
    add_argument(
        "--output-index", type=make_integer_parser(0), default=0, metavar="N", help="the output that holds the classes"
    )
    add_argument("--sequence", action="store_true", help="carry state over from each sample to the next")
    add_argument("--mean", type=float, nargs="+", help="for images: the input is (pixel - MEAN) / STD (default: 0)")
    add_argument("--std", type=float, nargs="+", help="(default: 1; without either, pixels span the quantized range)")


def _read_dataset(args: argparse.Namespace, graph: Graph) -> Dataset:
    from dataclasses import replace

    from tvm_npu.cli import npz
    from tvm_npu.evaluation import dataset

    normalization = dataset.Normalization(args.mean or [0], args.std or [1]) if args.mean or args.std else None
    if args.inputs.is_dir():
        samples = dataset.read_directory(args.inputs, graph, lambda path: npz.read_inputs(path, graph), normalization)
    else:
        samples = dataset.make_array_dataset(graph.inputs, npz.read_inputs(args.inputs, graph), args.inputs)
    if normalization and not samples.normalization:
        raise Refusal(f"--mean and --std apply to images, and {args.inputs} holds none. Normalize the arrays instead.")
    return replace(samples, labels=npz.read_single_array(args.labels), class_names=()) if args.labels else samples


def handle_command(args: argparse.Namespace) -> ExitStatus:
    from tvm_npu.backend.io_format import IOFormat
    from tvm_npu.evaluation.evaluator import Evaluator
    from tvm_npu.evaluation.float_model import read_float_model
    from tvm_npu.explore.views import is_saved_view
    from tvm_npu.frontends import read_graph
    from tvm_npu.verification import SourceModel

    if args.json:
        check_inputs_not_overwritten([args.model, args.inputs, args.labels, args.float_model], [args.json])
        check_replaceable(args.json, is_saved_view)
    graph, io_format = read_graph(args.model, args.signature), IOFormat(args.nhwc, args.integer_io)
    source = SourceModel(args.model, io_format.apply_to_graph(graph), io_format)
    float_model = read_float_model(args.float_model) if args.float_model else None
    # This validates the data, so that invalid data fails before the model is compiled.
    evaluator = Evaluator(source, _read_dataset(args, source.graph), float_model, args.output_index, args.sequence)
    built = tvm_npu.build(graph, args.accelerator_config, **get_build_options(args))
    evaluation = evaluator.evaluate_build(built, args.reference_samples)
    if args.json:
        evaluation.save_json(args.json)
    print(built)
    evaluation.print_to_console()
    if args.json:
        print(f"\nWrote {args.json}")
    return ExitStatus.SUCCESS
