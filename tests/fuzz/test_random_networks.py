"""A short fuzzing run. To shrink a failing seed, run `scripts/fuzz.py --start SEED --count 1`."""

import pytest

from tests.fuzz.cases import FuzzCase, generate_case, shrink_case
from tests.fuzz.oracle import check_case


@pytest.mark.parametrize("seed", range(90))
def test_random_network_is_exact_and_within_budgets(seed):
    check_case(generate_case(seed))


def test_failure_shrinks_to_minimal_case():
    def is_failing(case):
        return case.shape[1] > 5 and any(name == "pool" for name, _ in case.steps)

    steps = (("convolution", 1), ("pool", 2), ("join", 3))
    shrunk = shrink_case(
        generate_case(0)._replace(shape=(1, 48, 20, 8), steps=steps, sram_budget_ratio=1.5), is_failing
    )
    assert (shrunk.shape, shrunk.steps, shrunk.sram_budget_ratio) == ((1, 6, 1, 1), (("pool", 2),), None)


def test_minimum_sram_holds_with_fragmented_smallest_proposal():
    names = ["requantize", "softmax", "reduction", "convolution", "concatenation", "residual"]
    steps = tuple(zip(names, (3142, 1308, 8651, 491, 253, 5939), strict=True))
    system = ("ethos-u85-512", "Ethos_U85_SYS_DRAM_Mid", "Shared_Sram")
    check_case(FuzzCase(21103, (1, 51, 10, 8), "int8", 0.3, steps, system, "Performance", 0.9, None))
