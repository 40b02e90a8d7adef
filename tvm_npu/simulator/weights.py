"""Decoded weights and scales, and the steps of decoding that all NPU families share."""

from typing import NamedTuple, Self

import numpy as np

from tvm_npu.simulator.commands import StreamError
from tvm_npu.simulator.memory import Array, Memory, StridedRange


class Weights(NamedTuple):
    values: Array  # [tap row, tap column, IFM channel, OFM channel]; depthwise has one IFM channel
    max_l1_norm: int  # the largest sum of magnitudes in one OFM channel

    @classmethod
    def from_values(cls, values: Array) -> Self:
        return cls(values, int(np.abs(values).sum(axis=(0, 1, 2)).max()))


class Scales(NamedTuple):
    """Arrays with one entry per OFM channel."""

    bias: Array
    multiplier: Array
    shift: Array


def read_streams(areas: tuple[StridedRange, ...], memory: Memory) -> tuple[bytes, ...]:
    return tuple(area.get_byte_view(memory).tobytes() for area in areas)


def check_weight_count(actual: int, expected: int) -> None:
    if actual != expected:
        raise StreamError(f"needs {expected} weights, padding included, but its stream holds {actual}")
