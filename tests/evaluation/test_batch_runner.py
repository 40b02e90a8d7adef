"""A batch gives the reference's results on random networks, whose kernels take all of its paths."""

import numpy as np
import pytest

from tests.fuzz.cases import generate_case, generate_model
from tests.models import assert_outputs_equal, build_model
from tvm_npu.evaluation import batch_kernels
from tvm_npu.evaluation.batch_runner import BatchRunner
from tvm_npu.reference import run_reference
from tvm_npu.runtime.executor import generate_random_inputs


@pytest.mark.parametrize("seed", range(10))
def test_batch_matches_reference(monkeypatch, seed):
    if seed % 2:
        monkeypatch.setattr(batch_kernels, "_MIN_TABULATED_ELEMENTS", 1)
    case = generate_case(seed)
    model = generate_model(case)
    built = build_model(model, case.system[0], optimise=case.optimise)
    samples = generate_random_inputs(built.graph.inputs, 3, seed)
    outputs = BatchRunner(built.program).run_batch([np.stack(arrays) for arrays in zip(*samples, strict=True)])
    for index, sample in enumerate(samples):
        assert_outputs_equal([batch[index] for batch in outputs], run_reference(model, [sample])[0].outputs)
