"""Compares a model that is already compiled with the reference for its source."""

from collections.abc import Sequence

import numpy as np

from relay_patterns.ir.tensor import Tensor
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.precompiled.model import InferenceResult, PrecompiledModel
from tvm_npu.reference import ReferenceResult
from tvm_npu.simulator import StreamError
from tvm_npu.verification import (
    SourceModel,
    VerificationResult,
    check_reference_rounding,
    compute_expected,
    describe_difference,
    find_final_logits,
    make_runs,
)

_SOURCE_REMEDY = "Give the model that it was compiled from, with the same --nhwc and --integer-io."


def verify_precompiled(
    compiled: PrecompiledModel,
    source: SourceModel,
    inputs: Sequence[Sequence[Array]] | None = None,
    count: int | None = None,
    seed: int = 0,
) -> VerificationResult:
    """`inputs`, `count` and `seed` are those of `verify`. Raises `Refusal` if the two interfaces differ."""
    graph, runs = source.graph, make_runs(source.graph, inputs, count, seed)
    try:
        compiled.check_inputs(runs[0])
    except Refusal as refusal:
        raise Refusal(f"The compiled model has other inputs than {source.path}. {_SOURCE_REMEDY}") from refusal
    if compiled.output_count != len(graph.outputs):
        raise Refusal(
            f"The compiled model has {compiled.output_count} output(s), and {source.path} has {len(graph.outputs)}. "
            f"{_SOURCE_REMEDY}"
        )
    verification = VerificationResult(run_count=len(runs), signature=source.signature)
    for tensor, declared in zip((*graph.inputs, *graph.outputs), compiled.interface_tensors, strict=False):
        if tensor.quantization and declared.quantization not in (None, tensor.quantization):
            verification.differences.append(f"{tensor.name!r} has {declared.quantization}, not {tensor.quantization}")
    logits = [tensor for tensor in find_final_logits(graph) if tensor.quantization and tensor.shape]
    expected_runs = compute_expected(source, runs, logits, verification)
    try:
        for run_index, (run_inputs, expected) in enumerate(zip(runs, expected_runs, strict=True)):
            actual = compiled.run_inference(run_inputs, graph.outputs)
            for tensor, values, reference in zip(graph.outputs, actual.outputs, expected.outputs, strict=True):
                verification.value_count += reference.size
                if difference := describe_difference(values, reference):
                    verification.differences.append(f"run {run_index}, {tensor.name!r}: {difference}")
            for tensor in logits:
                _compare_logits(tensor, actual, expected, run_index, verification)
    except StreamError as error:
        verification.differences.append(f"the simulator stopped: {error}")
    if verification.differences:
        check_reference_rounding(source, verification)
    return verification


def _compare_logits(
    tensor: Tensor, actual: InferenceResult, expected: ReferenceResult, run_index: int, verification: VerificationResult
) -> None:
    """Softmax masks most errors, so compare its input too, if the compiled model was seen to compute one."""
    reference, class_count = expected.tensors.get(tensor.name), tensor.shape[-1]
    observed = [values for values in actual.softmax_inputs if values.shape[-1:] == (class_count,)]
    if reference is None or sum(values.size for values in observed) < reference.size:
        return
    observed_rows = {row for values in observed for row in _list_centred_rows(values, class_count)}
    expected_rows = _list_centred_rows(reference, class_count)
    verification.logit_count += reference.size
    if missing_count := sum(row not in observed_rows for row in expected_rows):
        difference = f"{missing_count:,} of {len(expected_rows):,} row(s) differ"
        verification.differences.append(f"run {run_index}, {tensor.name!r} before the softmax: {difference}")


def _list_centred_rows(values: Array, class_count: int) -> list[bytes]:
    """Subtract each row's maximum, which removes the zero point and does not change the softmax."""
    rows = values.reshape(-1, class_count).astype(np.int64)
    return [row.tobytes() for row in rows - rows.max(1, keepdims=True)]
