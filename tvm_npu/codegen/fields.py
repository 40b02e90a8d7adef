"""Packs columns of integers into the fixed-size records of a scale stream."""

import numpy as np

from tir_passes.ir.views import Array
from tir_passes.support.integer_math import ceil_div


def pack_fields(*fields: tuple[Array, int, bool]) -> bytes:
    """Interleave (values, bit count, is signed) columns as little-endian fields of whole bytes."""
    columns = []
    for values, bit_count, is_signed in fields:
        low = -(1 << bit_count - 1) if is_signed else 0
        high = low + (1 << bit_count)
        assert low <= values.min() and values.max() < high, (
            f"bias or scale range [{values.min()}, {values.max()}] exceeds [{low}, {high})"
        )
        columns.append(values.astype("<i8").view(np.uint8).reshape(-1, 8)[:, : ceil_div(bit_count, 8)])
    return np.hstack(columns).tobytes()
