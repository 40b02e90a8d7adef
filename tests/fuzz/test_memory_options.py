"""Random networks with a streamed input, external inputs or resident weights."""

import pytest

from tests.fuzz.cases import generate_case
from tests.fuzz.oracle import check_case
from tvm_npu.backend.memory_options import MemoryOptions

MEMORY_OPTIONS = (
    MemoryOptions(streamed_input=True),
    MemoryOptions(external_inputs=True),
    MemoryOptions(streamed_input=True, resident_weights=True),
    MemoryOptions(resident_weights=True),
    MemoryOptions(streamed_input=True),
    MemoryOptions(external_inputs=True, resident_weights=True),
)


@pytest.mark.parametrize("seed", range(1000, 1018))
def test_random_network_is_exact_and_within_budgets(seed):
    check_case(generate_case(seed), MEMORY_OPTIONS[seed % len(MEMORY_OPTIONS)])
