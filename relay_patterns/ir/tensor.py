"""A tensor of the model: its name, type and quantization."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tir_passes.ir.views import Array

BYTE_TYPES = ("int8", "uint8")
NARROW_TYPES = (*BYTE_TYPES, "int16")
NPU_TYPES = (*NARROW_TYPES, "int32")


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Quantization:
    """real = scale * (stored - zero_point)"""

    scale: float
    zero_point: int


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    quantization: Quantization | None = None  # For users and importers; operators hold integer parameters.
    data: Array | None = None  # Set only for a constant.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    def normalize_axis(self, axis: int) -> int:
        """Return `axis` as a non-negative index. Raise `IndexError` if it is out of range."""
        return range(len(self.shape))[axis]
