"""Runs a build, its reference and its float model on a dataset, and collects the results."""

import math
from collections.abc import Sequence

import numpy as np

from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.backend.build import Build
from tvm_npu.evaluation.batch_runner import BatchRunner
from tvm_npu.evaluation.classification import Classifier
from tvm_npu.evaluation.dataset import Dataset, normalize_labels, to_input_type, to_real_values
from tvm_npu.evaluation.float_model import FloatModel, convert_layout
from tvm_npu.evaluation.layer_errors import LayerErrorAccumulator, list_quantized_tensors
from tvm_npu.evaluation.parallel import map_batches, split_samples, track_progress
from tvm_npu.evaluation.results import Evaluation
from tvm_npu.explore.source_operators import get_source_operators
from tvm_npu.explore.views import Record
from tvm_npu.reference import ReferenceResult
from tvm_npu.runtime.executor import ProgramRunner
from tvm_npu.verification import SourceModel, VerificationResult, compute_expected, describe_difference

_MAX_CHUNK_ELEMENTS = 1 << 25  # Limits the tensors that one call of the reference or the float model holds.
_MAX_FLOAT_BATCH_SIZE = 256  # Keeps the progress bar moving.

type _BatchResult = tuple[Array, dict[int, Sequence[Array]]]  # The predictions, and the compared samples' outputs.


class Evaluator:
    def __init__(
        self,
        source: SourceModel,
        dataset: Dataset,
        float_model: FloatModel | None = None,
        output_index: int = 0,
        is_sequence: bool = False,
    ) -> None:
        """Each sample starts from the model's initial state, unless `is_sequence`."""
        self._source, self._graph, self._dataset, self._float_model = source, source.graph, dataset, float_model
        self._output_index, self._is_sequence = output_index, is_sequence and bool(source.graph.states)
        if output_index >= len(source.graph.outputs):
            raise Refusal(f"The model has {len(source.graph.outputs)} output(s). Give an --output-index below that.")
        self._classifier = classifier = Classifier(source.graph.outputs[output_index])
        if dataset.class_names and classifier.class_count not in (None, len(dataset.class_names)):
            raise Refusal(
                f"There are {len(dataset.class_names)} subdirectories, and the model has {classifier.class_count} "
                "classes. Name each subdirectory after its class index, or give --labels."
            )
        self._labels = dataset.labels
        if dataset.labels is not None:
            self._labels = normalize_labels(
                dataset.labels, dataset.sample_count, classifier.prediction_count, classifier.class_count
            )
        if float_model and source.graph.states:
            raise Refusal("--float-model cannot follow a model with state. Omit it, or make the state an input.")
        if float_model:
            float_model.convert_sample(self._read_real_sample(0))

    def evaluate_build(self, built: Build, reference_sample_count: int) -> Evaluation:
        """Compare `reference_sample_count` evenly spaced samples with the reference, or a sequence's first ones."""
        sample_count = self._dataset.sample_count
        compared_count = min(reference_sample_count, sample_count)
        spacing = 1 if self._is_sequence else sample_count / compared_count
        compared = [int(position * spacing) for position in range(compared_count)]
        verification, layer_errors = VerificationResult(), LayerErrorAccumulator(self._graph)
        predictions, outputs, expected = self._run_samples(built, compared, verification, layer_errors)

        expected_predictions = self._predict_classes([expected[index] for index in compared])
        exact_count = sum(
            not any(map(describe_difference, outputs[index], expected[index], strict=True)) for index in compared
        )
        record: Record = {
            "sample_count": sample_count,
            "top1_accuracy": self._compute_accuracy(predictions),
            "reference": verification.reference,
            "reference_sample_count": compared_count,
            "reference_agreement": exact_count / compared_count,
            "reference_top1_agreement": float(np.mean(predictions[compared] == expected_predictions)),
            "float_top1_accuracy": None,
            "float_top1_agreement": None,
            "normalization": self._dataset.normalization and self._dataset.normalization._asdict(),
        }
        layers = None
        if self._float_model:
            float_predictions = self._predict_with_float_model(self._float_model)
            record["float_top1_accuracy"] = self._compute_accuracy(float_predictions)
            record["float_top1_agreement"] = float(np.mean(predictions == float_predictions))
            layers = list(layer_errors.make_records(get_source_operators(self._graph, self._graph)))
        return Evaluation(record, self._count_classes(predictions), layers)

    def _read_sample(self, index: int) -> list[Array]:
        return list(map(to_input_type, self._graph.inputs, self._dataset.read_sample(index), strict=True))

    def _read_real_sample(self, index: int) -> list[Array]:
        return list(map(to_real_values, self._graph.inputs, self._dataset.read_sample(index), strict=True))

    def _predict_classes(self, runs: Sequence[Sequence[Array]]) -> Array:
        return self._classifier.predict_classes(np.stack([outputs[self._output_index] for outputs in runs]))

    def _run_samples(
        self, built: Build, compared: Sequence[int], verification: VerificationResult, errors: LayerErrorAccumulator
    ) -> tuple[Array, dict[int, Sequence[Array]], dict[int, Sequence[Array]]]:
        """Return all predictions, and the actual and the expected outputs of the `compared` samples."""
        runner = ProgramRunner(built.program) if self._is_sequence else BatchRunner(built.program)
        retained = set(compared)

        def run_batch(batch: range) -> _BatchResult:
            samples = list(map(self._read_sample, batch))
            runs: Sequence[Sequence[Array]]
            if isinstance(runner, ProgramRunner):
                runs = [runner.run(*sample) for sample in samples]
            else:
                outputs = runner.run_batch([np.stack(arrays) for arrays in zip(*samples, strict=True)])
                runs = [[array[position, ...] for array in outputs] for position in range(len(batch))]
            return self._predict_classes(runs), {i: x for i, x in zip(batch, runs, strict=True) if i in retained}

        batches = split_samples(self._dataset.sample_count, runner.batch_size if isinstance(runner, BatchRunner) else 1)
        first = run_batch(batches[0])  # Decodes the weights once, for all workers.
        with map_batches(run_batch, batches[1:], is_ordered=self._is_sequence) as pending:
            expected = self._run_reference(compared, verification, errors)  # Concurrently with the workers.
            results = [first, *(next(pending) for _ in track_progress("Evaluating", batches[1:]))]
        outputs = {index: arrays for _, batch_outputs in results for index, arrays in batch_outputs.items()}
        return np.concatenate([predictions for predictions, _ in results]), outputs, expected

    def _run_reference(
        self, indices: Sequence[int], verification: VerificationResult, errors: LayerErrorAccumulator
    ) -> dict[int, Sequence[Array]]:
        """Return the reference's outputs by sample, and add its inner tensors to `errors` if there is a float model."""
        graph, float_model = self._graph, self._float_model
        tensors = list_quantized_tensors(graph) if float_model else []
        chunk_size = max(1, _MAX_CHUNK_ELEMENTS // sum(x.size for x in (*graph.inputs, *graph.outputs, *tensors)))
        if graph.states:  # State persists within one call of the reference.
            chunk_size = len(indices) if self._is_sequence else 1
        chunks = [indices[batch.start : batch.stop] for batch in split_samples(len(indices), chunk_size)]
        expected: dict[int, Sequence[Array]] = {}
        for chunk in track_progress("Reference", chunks):
            results = compute_expected(self._source, list(map(self._read_sample, chunk)), tensors, verification)
            expected |= {index: result.outputs for index, result in zip(chunk, results, strict=True)}
            if float_model:
                self._add_layer_errors(float_model, chunk, results, errors)
        return expected

    def _add_layer_errors(
        self,
        model: FloatModel,
        indices: Sequence[int],
        results: Sequence[ReferenceResult],
        errors: LayerErrorAccumulator,
    ) -> None:
        float_results = model.compute_tensors(list(map(self._read_real_sample, indices)), model.tensor_names)
        for result, arrays in zip(results, float_results, strict=True):
            errors.add_sample(result.tensors, dict(zip(model.tensor_names, arrays, strict=True)))

    def _predict_with_float_model(self, model: FloatModel) -> Array:
        output, names = self._classifier.output, model.output_names[self._output_index :][:1]
        input_size = sum(tensor.size for tensor in self._graph.inputs)
        batch_size = min(_MAX_FLOAT_BATCH_SIZE, math.ceil(_MAX_CHUNK_ELEMENTS / (input_size + output.size)))
        predictions = []
        for batch in track_progress("Float model", split_samples(self._dataset.sample_count, batch_size)):
            results = model.compute_tensors(list(map(self._read_real_sample, batch)), names) if names else [[]]
            scores = [convert_layout(array, output.shape) for arrays in results for array in arrays]
            if not scores or scores[0].size != output.size:
                raise Refusal(
                    f"Output {self._output_index} of the float model is not {list(output.shape)}, as in the quantized "
                    "model. Give the float model that was quantized."
                )
            predictions.append(self._classifier.predict_classes(np.stack(scores)))
        return np.concatenate(predictions)

    def _compute_accuracy(self, predictions: Array) -> float | None:
        return None if self._labels is None else float(np.mean(predictions == self._labels))

    def _count_classes(self, predictions: Array) -> list[Record]:
        if self._labels is None:
            return []
        labels, positions, counts = np.unique(self._labels, return_inverse=True, return_counts=True)
        correct_counts = np.bincount(positions.ravel(), (predictions == self._labels).ravel())
        names = self._dataset.class_names
        return [
            {"label": label, "name": names[label] if names else None, "count": count, "accuracy": correct / count}
            for label, count, correct in zip(labels.tolist(), counts.tolist(), correct_counts.tolist(), strict=True)
        ]
