"""Compares the simulated outputs of a compiled model with a reference implementation."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from relay_patterns.ir.graph import Graph
from relay_patterns.ir.tensor import Tensor
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.api import Built
from tvm_npu.backend.compilation import Compilation
from tvm_npu.backend.io_format import IOFormat
from tvm_npu.backend.pipeline import recompile_graph
from tvm_npu.deploy import device
from tvm_npu.deploy.qemu import DEFAULT_COMPILER, DeviceError
from tvm_npu.frontends import ONNX, PYTORCH, TFLITE, TOSA, read_file, read_graph, select_importer
from tvm_npu.frontends.tflite.signatures import select_signature
from tvm_npu.reference import ReferenceResult, has_engine_dependent_rounding, run_reference
from tvm_npu.reference.float_comparison import FloatComparison
from tvm_npu.reference.float_rounding import has_float_arithmetic, matches_per_operator
from tvm_npu.reference.interpreters import is_micro_available
from tvm_npu.reference.overflow import is_reference_overflow
from tvm_npu.reference.pytorch import PyTorchComparison
from tvm_npu.reference.random_inputs import generate_valid_inputs
from tvm_npu.runtime.executor import GraphRunner, ProgramRunner, check_inputs
from tvm_npu.simulator import StreamError

DEFAULT_RUN_COUNT, STATEFUL_RUN_COUNT = 4, 20
_FLOAT_TOLERANCE = 1e-5  # Relative tolerance; the absolute tolerance is a tenth of it.
_MAX_DIFFERENCES_SHOWN = 3
_TFLITE_REFERENCE = "TFLite's reference kernels"
_LITERT_REFERENCE = "LiteRT's reference kernels (TFLite-Micro is missing)"


class SourceModel(NamedTuple):
    """A model file, and the graph that was imported from it and converted to `io_format`."""

    path: Path
    graph: Graph
    io_format: IOFormat

    @property
    def signature(self) -> str | None:
        return self.graph.signature.name if self.graph.signature else None


@dataclass
class VerificationResult:
    reference: str = "the imported operators on the CPU"
    run_count: int = 0
    on_qemu: bool = False
    value_count: int = 0
    logit_count: int = 0
    differences: list[str] = field(default_factory=list)
    first_mismatch: str = ""  # Describes the first layer that differs.
    deviation: str = ""  # Describes the error against a reference that is not bit-exact.
    signature: str | None = None

    @property
    def is_exact(self) -> bool:
        return not self.differences

    def __str__(self) -> str:
        signature = self.signature and f"Compared the signature {self.signature!r}."
        return "\n".join(filter(None, [self._format_summary(), self.deviation, signature])).rstrip()

    def _format_summary(self) -> str:
        if self.differences:
            shown = [*self.differences[:_MAX_DIFFERENCES_SHOWN], *filter(None, [self.first_mismatch])]
            return "\n  ".join([f"DIFFERENT from {self.reference}, in {len(self.differences)} place(s):", *shown])
        logits = f" and {self.logit_count:,} before the softmax" if self.logit_count else ""
        platform = " on QEMU's Cortex-M55" if self.on_qemu else ""
        return (
            f"Exact: {self.value_count:,} output values{logits}, over {self.run_count} run(s){platform}, "
            f"equal {self.reference}"
        )


def verify(
    built: Built,
    model: Path,
    inputs: Sequence[Sequence[Array]] | None = None,
    count: int | None = None,
    seed: int = 0,
    on_qemu: bool = False,
    compiler: str = DEFAULT_COMPILER,
) -> VerificationResult:
    """`inputs` has the inputs of each run, and is repeated if `count` asks for more; without it they are random.

    Raises `Refusal` if the outputs differ because of a limit of the reference.
    """
    graph, source = built.graph, SourceModel(model, built.graph, built.compilation.options.io_format)
    runs = make_runs(graph, inputs, count, seed)
    logits = find_final_logits(graph)
    verification = VerificationResult(run_count=len(runs), on_qemu=on_qemu, signature=source.signature)
    expected = compute_expected(source, runs, logits, verification)
    logits = tuple(x for x in logits if x.name in expected[0].tensors)  # Drop tensors that only the importer defines.
    try:
        compilations = [built.compilation]
        if logits:  # Softmax masks most errors, so compare its inputs too.
            compilations.append(recompile_graph(built.compilation, replace(graph, outputs=logits)))

        def compare_with(results: Sequence[ReferenceResult]) -> None:
            with (
                device.launch_on_qemu(*compilations, compiler=compiler)
                if on_qemu
                else _create_host_runners(*compilations) as runners
            ):
                expected_values = [result.outputs for result in results]
                verification.value_count = _compare_outputs(runners[0], runs, expected_values, verification.differences)
                if logits:
                    expected_values = [[result.tensors[x.name] for x in logits] for result in results]
                    verification.logit_count = _compare_outputs(
                        runners[1], runs, expected_values, verification.differences
                    )

        compare_with(expected)
        if verification.differences and _differs_by_float_rounding(source, runs, verification):
            deviation = (
                f"{verification.reference} differ in float32 rounding, although each operator agrees on the same "
                f"operands:\n  {verification.differences[0]}"
            )
            verification.reference, verification.differences = VerificationResult.reference, []
            compare_with(_run_imported_graph(graph, runs, logits))
            verification.deviation = deviation if verification.is_exact else ""
        if verification.differences:
            check_reference_rounding(source, verification)
            verification.first_mismatch = _find_first_mismatch(built, source, runs)
    except DeviceError as error:
        verification.differences.append(str(error))
    except StreamError as error:
        verification.differences.append(f"the simulator stopped: {error}")
    return verification


def make_runs(
    graph: Graph, inputs: Sequence[Sequence[Array]] | None, count: int | None, seed: int
) -> list[list[Array]]:
    if not inputs:
        count = count or (STATEFUL_RUN_COUNT if graph.states else DEFAULT_RUN_COUNT)
        return generate_valid_inputs(graph, count, seed)
    count = count or (STATEFUL_RUN_COUNT if graph.states and len(inputs) == 1 else len(inputs))
    return [check_inputs(graph.inputs, inputs[index % len(inputs)]) for index in range(count)]


def _create_host_runners(*compilations: Compilation) -> contextlib.nullcontext[list[ProgramRunner]]:
    return contextlib.nullcontext(
        [ProgramRunner(compilation.program, compilation.plan) for compilation in compilations]
    )


def _read_selected_tflite(source: SourceModel) -> bytes:
    """The file with the compiled signature as its subgraph 0, which is the one that the reference runs."""
    return select_signature(read_file(source.path), source.signature)[0]


def _differs_by_float_rounding(
    source: SourceModel, runs: Sequence[Sequence[Array]], result: VerificationResult
) -> bool:
    if result.reference not in (_TFLITE_REFERENCE, _LITERT_REFERENCE) or not has_float_arithmetic(source.graph):
        return False
    graph = source.graph if source.io_format == IOFormat() else read_graph(source.path, source.signature)
    model_inputs = [source.io_format.to_model_inputs(inputs, source.graph.inputs, graph.inputs) for inputs in runs]
    results = run_reference(_read_selected_tflite(source), model_inputs, include_intermediates=True)
    return matches_per_operator(
        graph, [(inputs, result.tensors) for inputs, result in zip(model_inputs, results, strict=True)]
    )


def _run_imported_graph(
    graph: Graph, runs: Sequence[Sequence[Array]], logits: Sequence[Tensor]
) -> list[ReferenceResult]:
    runner, output_count = GraphRunner(replace(graph, outputs=(*graph.outputs, *logits))), len(graph.outputs)
    return [
        ReferenceResult(
            values[:output_count], {x.name: value for x, value in zip(logits, values[output_count:], strict=True)}
        )
        for values in (runner.run(*inputs) for inputs in runs)
    ]


def check_reference_rounding(source: SourceModel, result: VerificationResult) -> None:
    if result.reference == _LITERT_REFERENCE and has_engine_dependent_rounding(_read_selected_tflite(source)):
        raise Refusal(
            "Cannot verify this model: TFLite-Micro is missing (`import tflite_micro` fails), and LiteRT rounds "
            "FULLY_CONNECTED and LSTM differently from it.\n"
            f"Against LiteRT, {result.differences[0]}.\n"
            "Run verify on Linux x86-64 with the tflite-micro package installed."
        )


def _find_first_mismatch(built: Built, source: SourceModel, runs: Sequence[Sequence[Array]]) -> str:
    """Describe the first differing layer, using the verified streams: another schedule may not fail."""
    from tvm_npu.explore.operators import assign_layer_numbers
    from tvm_npu.explore.source_operators import get_op_name
    from tvm_npu.explore.tensors import capture_tensors

    partition, runner = built.compilation.partition, ProgramRunner(built.program, built.compilation.plan)
    producers = {tensor: node for node in partition.nodes for tensor in node.outputs}
    observed = [capture_tensors(built, runner, inputs) for inputs in runs]
    result = VerificationResult("", len(runs))
    expected = compute_expected(source, runs, list(observed[0]), result)
    is_tflite = result.reference in (_TFLITE_REFERENCE, _LITERT_REFERENCE)
    source_nodes = {tensor: node for node in built.graph.nodes for tensor in node.outputs}
    for run_index, (actual, reference) in enumerate(zip(observed, expected, strict=True)):
        for tensor, values in actual.items():
            expected_values = reference.tensors.get(tensor.name)
            is_comparable = expected_values is not None and (expected_values.shape, expected_values.dtype) == (
                values.shape,
                values.dtype,
            )
            if is_comparable and (difference := describe_difference(values, reference.tensors[tensor.name])):
                node = producers[tensor]
                processor = "CPU" if node in partition.reasons else "NPU"
                layer = (
                    f"#{assign_layer_numbers(partition)[node.name]}, "
                    f"{get_op_name(node)} {tensor.name!r} on the {processor}"
                )
                tensors = {x.name: value for x, value in zip(built.graph.inputs, runs[run_index], strict=True)}
                tensors |= reference.tensors
                if is_tflite and is_reference_overflow(source_nodes[tensor], tensors, values, tensors[tensor.name]):
                    raise Refusal(
                        f"Cannot verify this model: the reference overflows int32 when it rescales layer {layer}. "
                        "The compiled model gives the correctly rounded and saturated result there.\n"
                        f"Quantize {tensor.name!r} with a larger scale, or pass --inputs that avoid those values."
                    )
                return f"The first layer that differs is {layer}, in run {run_index}: {difference}"
    return "No inner tensor differs on the host's simulator."


def find_final_logits(graph: Graph) -> tuple[Tensor, ...]:
    """Return the input of each softmax that reaches an output through only reshapes and conversions."""
    producers = {tensor: node for node in graph.nodes for tensor in node.outputs}
    logits = []
    for tensor in graph.outputs:
        while (node := producers.get(tensor)) and node.inputs[0].size == tensor.size:
            tensor = node.inputs[0]
            if node.op.name.endswith("softmax"):
                logits.append(tensor)
                break
    return tuple(tensor for tensor in dict.fromkeys(logits) if tensor in producers)


def compute_expected(
    source: SourceModel,
    runs: Sequence[Sequence[Array]],
    logits: Sequence[Tensor],
    verification: VerificationResult,
) -> list[ReferenceResult]:
    """Run the reference for the format of `source`, and record its name in `verification`."""
    (model, graph, io_format), data = source, read_file(source.path)
    importer = select_importer(model, data)
    original_graph = graph if io_format == IOFormat() else read_graph(model, source.signature)
    model_inputs = [io_format.to_model_inputs(inputs, graph.inputs, original_graph.inputs) for inputs in runs]
    if importer is TFLITE:
        verification.reference = _TFLITE_REFERENCE if is_micro_available() else _LITERT_REFERENCE
        results = run_reference(_read_selected_tflite(source), model_inputs, include_intermediates=bool(logits))
        return [
            ReferenceResult(io_format.to_external_outputs(result.outputs, graph.outputs), result.tensors)
            for result in results
        ]
    if importer is TOSA:
        from tvm_npu.reference import tosa

        verification.reference = "TOSA's reference model"
        results = tosa.run_reference(data, model_inputs, [x.name for x in logits])
        return [
            ReferenceResult(io_format.to_external_outputs(result.outputs, graph.outputs), result.tensors)
            for result in results
        ]
    expected = _run_imported_graph(graph, runs, logits)
    if importer in (ONNX, PYTORCH):
        comparison = _create_float_comparison(model, data)
        outputs = [
            io_format.to_external_outputs(comparison.run_inference(inputs), graph.outputs) for inputs in model_inputs
        ]
        expected = [ReferenceResult(values, result.tensors) for values, result in zip(outputs, expected, strict=True)]
        verification.deviation = str(comparison)
        if comparison.mismatches:
            verification.reference = comparison.name
            verification.differences += comparison.mismatches
    return expected


def _create_float_comparison(model: Path, data: bytes) -> FloatComparison:
    if select_importer(model, data) is PYTORCH:
        return PyTorchComparison(data)
    from tvm_npu.reference.onnx import OnnxRuntimeComparison  # This needs the extra `onnx`.

    return OnnxRuntimeComparison(data, model.parent)


def _compare_outputs(
    runner: ProgramRunner | device.DeviceRunner,
    runs: Sequence[Sequence[Array]],
    expected_runs: Sequence[Sequence[Array]],
    differences: list[str],
) -> int:
    """Append mismatches to `differences`, and return the number of values compared."""
    for run_index, (inputs, expected) in enumerate(zip(runs, expected_runs, strict=True)):
        for address, actual, reference in zip(runner.program.outputs, runner.run(*inputs), expected, strict=True):
            if difference := describe_difference(actual, reference):
                differences.append(f"run {run_index}, {address.tensor.name!r}: {difference}")
    return sum(value.size for expected in expected_runs for value in expected)


def describe_difference(actual: Array, expected: Array) -> str | None:
    """Describe the mismatch, or return None if integers are equal and floats within `_FLOAT_TOLERANCE`."""
    if (actual.dtype, np.squeeze(actual).shape) != (expected.dtype, np.squeeze(expected).shape):
        return f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    actual, expected = np.atleast_1d(actual, expected.reshape(actual.shape))
    mismatches = actual != expected
    if actual.dtype.kind == "f":
        mismatches = ~np.isclose(actual, expected, _FLOAT_TOLERANCE, _FLOAT_TOLERANCE / 10, equal_nan=True)
    if not mismatches.any():
        return None
    first_index = tuple(np.argwhere(mismatches)[0].tolist())
    max_error = np.abs(actual[mismatches].astype(float) - expected[mismatches]).max()
    return (
        f"{mismatches.sum():,} of {mismatches.size:,} values differ, by up to {max_error:g}; "
        f"the first, at {list(first_index)}, is {actual[first_index]} and should be {expected[first_index]}"
    )
