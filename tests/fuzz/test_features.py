"""Each network targets one planner feature, and fails if that feature is incorrect or unused."""

import pytest

from tests.fuzz.cases import FuzzCase
from tests.fuzz.operators import RandomNetworkBuilder
from tests.fuzz.oracle import check_case
from tests.models import assert_exact
from tir_passes.cascader.plan import Transfer

U55_32_SYSTEM = ("ethos-u55-32", "Ethos_U55_High_End_Embedded", "Shared_Sram")
U55_128_SYSTEM = ("ethos-u55-128", "Ethos_U55_High_End_Embedded", "Shared_Sram")
U65_CACHED_SYSTEM = ("ethos-u65-512", "Ethos_U65_Client_Server", "Dedicated_Sram")

FEATURE_CASES = {
    "rolling buffer": ((1, 30, 9, 3), "convolution depthwise pool", U55_128_SYSTEM, "Size"),
    "rewrite_in_place": ((1, 9, 7, 8), "activation constant_arithmetic join residual", U55_128_SYSTEM, "Size"),
    "fold_width_into_channels": ((1, 24, 32, 1), "convolution", U55_128_SYSTEM, "Performance"),
    "split_global_means": ((1, 20, 9, 4), "head", U55_128_SYSTEM, "Size"),
    "split_expansion_depth": ((1, 3, 3, 32), "bottleneck", U55_128_SYSTEM, "Size"),
    "rematerialize_skip_connections": ((1, 12, 8, 4), "long_skip", U55_32_SYSTEM, "Size"),
    "eliminate_upsampling": ((1, 12, 8, 8), "upsample", U55_128_SYSTEM, "Performance"),
    "separate_concatenated_skips": ((1, 24, 16, 1), "pyramid", U55_128_SYSTEM, "Size"),
    "sink_luts_into_pools": ((1, 16, 16, 8), "activated_pool", U55_128_SYSTEM, "Performance"),
    "transpose_network": ((1, 6, 40, 2), "convolution bottleneck", U55_128_SYSTEM, "Size"),
    "transpose_for_speed": ((1, 24, 3, 16), "depthwise pointwise depthwise", U55_128_SYSTEM, "Performance"),
    "weights fetched ahead": (
        (1, 16, 16, 16),
        "bottleneck bottleneck weight_bound_layers",
        U55_128_SYSTEM,
        "Performance",
    ),
    "cache": ((1, 10, 8, 16), "bottleneck weight_bound_layers", U65_CACHED_SYSTEM, "Performance"),
    "table": ((1, 20, 6, 8), "pointwise activation depthwise activation pool", U55_32_SYSTEM, "Size"),
    "state": ((1, 2, 3, 8), "pointwise state convolution state", U55_128_SYSTEM, "Size"),
    "CPU operator": ((1, 6, 5, 8), "activation cpu_fallback convolution", U55_128_SYSTEM, "Size"),
}


def make_feature_case(seed, shape, names, system, optimise):
    steps = tuple((name, 10 * seed + index) for index, name in enumerate(names.split()))
    return FuzzCase(seed, shape, "int8", 0, steps, system, optimise, None, None)


@pytest.mark.parametrize("feature", FEATURE_CASES)
def test_feature_is_used_and_exact(feature):
    assert feature in set().union(
        *(check_case(make_feature_case(seed, *FEATURE_CASES[feature])) for seed in range(1, 5))
    )


def test_min_sram_is_reached_when_initial_estimates_are_too_low():
    steps = (("resize", 8982),)
    system = ("ethos-u65-512", "Ethos_U65_High_End", "Shared_Sram")
    assert "SRAM budget refused" in check_case(
        FuzzCase(606, (1, 51, 17, 4), "int8", 0, steps, system, "Performance", 0.9, None)
    )


def test_luts_are_reloaded_when_slots_are_exhausted():
    builder = RandomNetworkBuilder(0)
    x = builder.add_input((1, 12, 4, 8))
    for _ in range(10):
        x = builder.add_unary("LEAKY_RELU", builder.add_conv(x, 32), alpha=0.3)
    built = assert_exact(builder.serialize_model(builder.add_conv(x, 4)), cpu=False, runs=1, sram_budget="min")
    loads = [step.data for step in built.compilation.plan.steps if isinstance(step, Transfer) and len(step.data) == 256]
    assert len(loads) > len(set(loads))


def test_weights_are_aligned_with_odd_row_sizes():
    names = ["join", "dense", "pad", "activation", "state", "attention", "state", "pointwise"]
    steps = tuple(zip(names, (8339, 9267, 8016, 3991, 3670, 1400, 7241, 2622), strict=True))
    check_case(
        FuzzCase(
            2323, (1, 1, 96, 1), "int8", 0, steps, ("ethos-u55-256", *U55_128_SYSTEM[1:]), "Performance", 1.3, None
        )
    )


def test_reported_min_cycles_is_lower_bound_for_all_strategies():
    steps = (("transpose", 4961), ("pool", 5149), ("upsample", 4960), ("inception", 5313))
    system = ("ethos-u65-512", "Ethos_U65_Embedded", "Shared_Sram")
    assert "cycle budget refused" in check_case(
        FuzzCase(13925, (1, 1, 8, 2), "int8", 0, steps, system, "Size", None, 0.9)
    )


def test_stateful_reference_handles_missing_tflite_micro_kernel():
    steps = (("dense", 2411), ("reduction", 4398), ("state", 5388))
    assert "state" in check_case(
        FuzzCase(100524, (1, 1, 1, 1), "int16", 0, steps, U55_32_SYSTEM, "Performance", None, None)
    )
