"""A case specifies a network and a target. Removing any part of it gives another valid case."""

from typing import NamedTuple

import numpy as np

from tests.fuzz import sequence_steps, signal_steps  # noqa: F401  (they register steps)
from tests.fuzz.operators import MAX_ELEMENT_COUNT, RandomNetworkBuilder
from tests.fuzz.steps import STEPS
from tir_passes.hardware.accelerator import MAX_EXTENT
from tir_passes.hardware.registry import ARCHITECTURES

_SYSTEMS = {
    "u55": [
        (f"Ethos_U55_{tier}_Embedded", mode) for tier in ("High_End", "Deep") for mode in ("Shared_Sram", "Sram_Only")
    ]
    + [("Ethos_U55_High_End_Embedded", "Shared_Sram")] * 2,
    "u65": [
        ("Ethos_U65_Client_Server", "Dedicated_Sram"),
        ("Ethos_U65_Mid_End", "Dedicated_Sram"),
        ("Ethos_U65_High_End", "Shared_Sram"),
        ("Ethos_U65_Embedded", "Shared_Sram"),
        ("Ethos_U65_High_End", "Sram_Only"),
    ],
    "u85": [
        ("Ethos_U85_SYS_Flash_High", "Shared_Sram"),
        ("Ethos_U85_SYS_Flash_Low", "Shared_Sram"),
        ("Ethos_U85_SYS_DRAM_Mid", "Shared_Sram"),
        ("Ethos_U85_SYS_DRAM_Low", "Dedicated_Sram"),
        ("Ethos_U85_SYS_DRAM_High", "Dedicated_Sram"),
        ("Ethos_U85_SYS_Flash_High", "Sram_Only"),
    ],
}


class FuzzCase(NamedTuple):
    seed: int
    shape: tuple
    dtype: str
    extreme_value_rate: float
    steps: tuple  # The name and seed of each step.
    system: tuple  # accelerator, system configuration and memory mode
    optimise: str
    sram_budget_ratio: float | None  # The SRAM budget as a multiple of the minimum.
    cycle_budget_ratio: float | None  # The cycle budget as a multiple of the minimum.


def generate_case(seed, accelerator_prefix=""):
    builder = RandomNetworkBuilder(seed)
    shape = builder.choose_one(
        *[(1, builder.sample_integer(20, 64), builder.sample_integer(4, 20), builder.choose_one(1, 3, 4, 8, 16))] * 4,
        *[(1, 4 * builder.sample_integer(2, 8), 4 * builder.sample_integer(1, 6), builder.choose_one(1, 3, 8, 16))] * 2,
        *[(1, builder.sample_integer(1, 12), builder.sample_integer(1, 12), builder.sample_integer(1, 40))] * 2,
        (1, builder.sample_integer(4, 16), builder.sample_integer(24, 64), builder.sample_integer(1, 4)),
        (
            builder.sample_integer(1, 3),
            builder.sample_integer(1, 9),
            builder.sample_integer(1, 9),
            builder.sample_integer(1, 20),
        ),
        (
            1,
            *builder.choose_one((1, builder.sample_integer(20, 150)), (builder.sample_integer(20, 150), 1)),
            builder.sample_integer(1, 24),
        ),
    )
    dtype = builder.choose_one("int8", "int8", "int8", "int8", "int16", "uint8")
    weights = np.array([weight for _, weight, _ in STEPS.values()])
    names = builder.rng.choice(
        list(STEPS),
        builder.sample_integer(12, 20) if builder.sample_bool(0.03) else builder.sample_integer(2, 6),
        p=weights / weights.sum(),
    ).tolist()
    if dtype != "uint8" and builder.sample_bool(0.12):
        for _ in range(builder.sample_integer(1, 2)):
            names.insert(builder.sample_integer(0, len(names)), "state")
    if builder.sample_bool(0.005):  # Exceed the maximum extent of the NPU's registers.
        shape, names = (
            (1, *builder.rng.permutation([1, MAX_EXTENT + builder.sample_integer(1, 99)]).tolist(), 1),
            ["depthwise", "pool"],
        )
    steps = tuple((name, builder.sample_integer(0, 9999)) for name in names)
    accelerator = builder.choose_one(*(name for name in ARCHITECTURES if name.startswith(accelerator_prefix)))
    system = (accelerator, *builder.choose_one(*_SYSTEMS[accelerator.split("-")[1]]))
    sram_budget_ratio = builder.choose_one(
        None, None, 0.9, 1.0, *builder.rng.uniform(1, [1.2, 1.5, 3]).round(2).tolist()
    )
    cycle_budget_ratio = builder.choose_one(0.9, 1.0, 1.05, 1.3) if builder.sample_bool(0.15) else None
    optimise = builder.choose_one("Performance", "Performance", "Size")
    return FuzzCase(
        seed,
        shape,
        dtype,
        builder.choose_one(0, 0, 0.1, 0.3, 0.7),
        steps,
        system,
        optimise,
        sram_budget_ratio,
        cycle_budget_ratio,
    )


def generate_model(case):
    """Return the .tflite bytes of `case`. Unconsumed feature maps and a few others are outputs."""
    builder = RandomNetworkBuilder(case.seed, case.extreme_value_rate)
    builder.graph.inputs.append(builder.add_random_tensor(case.shape, case.dtype))
    builder.feature_maps.append(builder.graph.inputs[0])
    for name, seed in case.steps:
        function, _, types = STEPS[name]
        builder.rng = np.random.default_rng(seed)
        x = builder.feature_maps[-min(int(builder.rng.geometric(0.8)), len(builder.feature_maps))]
        is_output = builder.sample_bool(0.07)
        if builder.get_dtype(x) in types and builder.count_elements(x) <= 2 * MAX_ELEMENT_COUNT:
            builder.feature_maps.append(function(builder, x))
            builder.extra_outputs += builder.feature_maps[-1:] * is_output
    if not builder.graph.operators:
        builder.feature_maps.append(builder.add_conv(builder.feature_maps[0]))
    consumed = {x for operator in builder.graph.operators for x in operator.inputs}
    if builder.variables:
        builder.initialize_resources(**builder.variables)
        builder.graph.operators.insert(0, builder.graph.operators.pop())
    return builder.serialize_model(
        *dict.fromkeys(
            [builder.feature_maps[-1], *builder.extra_outputs, *(x for x in builder.feature_maps if x not in consumed)]
        )
    )


def generate_simpler_cases(case):
    """Yield the cases that simplify `case` in one respect."""
    for index in reversed(range(len(case.steps))):
        yield case._replace(steps=case.steps[:index] + case.steps[index + 1 :])
    for field, default in {
        "cycle_budget_ratio": None,
        "sram_budget_ratio": None,
        "extreme_value_rate": 0,
        "dtype": "int8",
    }.items():
        if getattr(case, field) != default:
            yield case._replace(**{field: default})
    for axis, size in enumerate(case.shape):
        for smaller in sorted({1, size // 2, size * 3 // 4} - {0, size}):
            yield case._replace(shape=(*case.shape[:axis], smaller, *case.shape[axis + 1 :]))


def shrink_case(case, is_failing):
    """Return a locally minimal case for which `is_failing` holds."""
    while smaller := next(filter(is_failing, generate_simpler_cases(case)), None):
        case = smaller
    return case
