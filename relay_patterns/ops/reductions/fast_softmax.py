"""Softmax over few classes in about half the kernels, with a cheaper reciprocal and TFLite's results.

This reciprocal differs from TFLite's by less than the effect of one unit of the sum, which matters only at sums where a
result changes. The search checks all such sums, and perturbs two tables until the results match: the initial estimates
of Newton's method, which affect the reciprocal's low bits, and the low bits of the exponentials, which the sum
discards.
"""

import functools
from dataclasses import dataclass, replace

import numpy as np

from relay_patterns.emit import alu
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.ir import fixed_functions as fixed
from relay_patterns.ir.fixed_point import apply_scale, get_dtype_range
from tir_passes.hardware.accelerator import Op, Rounding
from tir_passes.ir.layers import Scale
from tir_passes.ir.views import Array, View

MAX_CLASSES = 32  # With more classes, the reciprocal of the largest sum has too few bits.
MIN_SUM = 1 << 31 - fixed.SUM_INTEGER_BITS  # The contribution of the row maximum alone.
_RECIPROCAL_BITS, _PRODUCT_BITS = 50, 29
_NEWTON_BIASES = 4, 8, 12, 16, 32  # Added to 2.0 in units of 2^-29, since Newton's method underestimates.
_RESULT_SHIFT = _RECIPROCAL_BITS + fixed.SUM_INTEGER_BITS - 8
_MAX_ATTEMPTS = 150


@dataclass(frozen=True, eq=False)
class FastSoftmax:
    exponentials: Array
    initial_estimates: Array  # Estimates of 2^50 / sum for 256 bins of sums.
    bin_bits: int
    iterations: int
    biased_two: int

    def compute_reciprocals(self, sums: Array) -> Array:
        estimate = self.initial_estimates[((sums - MIN_SUM) >> self.bin_bits).clip(max=255)]
        for _ in range(self.iterations):
            correction = self.biased_two - apply_scale(
                sums, estimate, _RECIPROCAL_BITS - _PRODUCT_BITS, Rounding.NATURAL
            )
            estimate = fixed.saturate_to_dtype(apply_scale(correction, estimate, _PRODUCT_BITS, Rounding.NATURAL))
        return np.asarray(estimate)

    def lower(self, builder: LayerBuilder, exp_values: View, sums: View, dtype: str) -> View:
        if not builder.architecture.limits.saturates_int32:
            # Only the reciprocal of MIN_SUM overflows. The next sum has the same results: the maximum, and zeros.
            sums = alu.emit_binary(builder, Op.MAX, sums, MIN_SUM + 1)
        estimate = alu.emit_binned_lookup(builder, sums, MIN_SUM, self.bin_bits, self.initial_estimates)
        for _ in range(self.iterations):
            product = alu.emit_binary(builder, Op.MUL, sums, estimate, scale=Scale(1, _RECIPROCAL_BITS - _PRODUCT_BITS))
            correction = alu.emit_binary(builder, Op.SUB, self.biased_two, product)
            estimate = alu.emit_binary(builder, Op.MUL, correction, estimate, scale=Scale(1, _PRODUCT_BITS))
        scale, zero_point = Scale(1, _RESULT_SHIFT), get_dtype_range(dtype)[0]
        return alu.emit_binary(
            builder,
            Op.MUL,
            exp_values,
            estimate,
            dtype,
            scale=scale,
            rounding=Rounding.NATURAL,
            ofm_zero_point=zero_point,
        )


def find_fast_softmax(exponentials: Array, class_count: int) -> FastSoftmax | None:
    """Return parameters that reproduce TFLite's 8-bit results, or None if the search fails."""
    if class_count > MAX_CLASSES or exponentials[-1] != fixed.Q0_ONE or exponentials.min() < 0:
        return None
    return _search_newton_biases(exponentials.astype(np.int64).tobytes(), class_count)


@functools.lru_cache(maxsize=256)  # A search takes up to a second, and an unrolled loop repeats its softmax.
def _search_newton_biases(exponentials: bytes, class_count: int) -> FastSoftmax | None:
    exp_values = np.frombuffer(exponentials, np.int64)
    searches = (
        _search_parameters(exp_values, class_count, bias) for bias in _NEWTON_BIASES if bias * class_count <= 256
    )
    return next(filter(None, searches), None)


def _search_parameters(exp_values: Array, class_count: int, bias: int) -> FastSoftmax | None:
    tolerance, biased_two = bias * 2**-28, (2 << _PRODUCT_BITS) + bias
    entries, sums = _find_critical_sums(exp_values, class_count)
    expected = fixed.compute_softmax_output(exp_values[entries], sums, 8).clip(max=255)
    lowest, highest = _get_exponential_bounds(exp_values, tolerance)

    bin_bits = (max(class_count - 1, 1) * MIN_SUM // 256 - 1).bit_length()
    iterations = 2 if class_count <= 5 else 3  # Each iteration squares the error, which starts at half a bin.
    error, edges = tolerance ** (0.5**iterations), MIN_SUM + (np.arange(257) << bin_bits)
    bins, rng = ((sums - MIN_SUM) >> bin_bits).clip(max=255), np.random.RandomState(0)
    estimates = 2 / (edges[:-1] + edges[1:])
    best_estimates, best_conflicts, min_conflict_count = estimates, bins, 257
    # The range of its exponential that gives the expected result at each sum, for `previous_estimates`.
    first, last, previous_estimates = np.empty_like(sums), np.empty_like(sums), np.zeros_like(estimates)
    for _ in range(_MAX_ATTEMPTS):
        candidate = FastSoftmax(
            exp_values,
            fixed.saturate_to_dtype(estimates * 2**_RECIPROCAL_BITS).astype(np.int32),
            bin_bits,
            iterations,
            biased_two,
        )
        changed, previous_estimates = np.flatnonzero((estimates != previous_estimates)[bins]), estimates
        inverses, results = candidate.compute_reciprocals(sums[changed]), expected[changed]
        first[changed], end = (-((2 * results + side << _RESULT_SHIFT - 1) // -inverses) for side in (-1, 1))
        last[changed] = np.where(results < 255, end - 1, fixed.Q0_ONE)
        lower_bounds, upper_bounds = lowest.copy(), highest.copy()
        np.maximum.at(lower_bounds, entries, first)
        np.minimum.at(upper_bounds, entries, last)
        if (lower_bounds <= upper_bounds).all():
            return replace(candidate, exponentials=exp_values.clip(lower_bounds, upper_bounds).astype(np.int32))
        if (conflict_count := int((lower_bounds > upper_bounds).sum())) <= min_conflict_count:
            best_estimates, best_conflicts, min_conflict_count = (
                estimates,
                bins[(first > upper_bounds[entries]) | (last < lower_bounds[entries])],
                conflict_count,
            )
        estimates, resampled_bins = best_estimates.copy(), rng.choice(best_conflicts, 2)
        min_estimate, max_estimate = (1 - error) / edges[resampled_bins], (1 + error) / edges[resampled_bins + 1]
        # Favors the extremes.
        estimates[resampled_bins] = min_estimate + (max_estimate - min_estimate) * rng.beta(
            0.3, 0.3, len(resampled_bins)
        )
    return None


def _find_critical_sums(exp_values: Array, class_count: int) -> tuple[Array, Array]:
    """Return (exponential index, sum) for each reachable sum within 2 of a change in the result."""
    thresholds = exp_values[:, None] // (8 * np.arange(1, 512, 2))
    contributions = np.append(fixed.divide_by_power_of_two(exp_values[:-1], fixed.SUM_INTEGER_BITS), 0)
    sums = np.concatenate([thresholds + offset for offset in range(-1, 3)], axis=1)
    is_reachable = (sums >= MIN_SUM + contributions[:, None]) & (sums <= class_count * MIN_SUM)
    return np.nonzero(is_reachable)[0], sums[is_reachable]


def _get_exponential_bounds(exp_values: Array, tolerance: float) -> tuple[Array, Array]:
    """Return the range of each exponential that preserves the sum and its set of critical sums."""
    slack, half = np.ceil(exp_values * tolerance).astype(np.int64), 1 << fixed.SUM_INTEGER_BITS - 1
    rounded = fixed.divide_by_power_of_two(exp_values, fixed.SUM_INTEGER_BITS) << fixed.SUM_INTEGER_BITS
    return np.maximum(exp_values - slack, rounded - half), np.minimum(exp_values + slack, rounded + half - 1).clip(
        max=fixed.Q0_ONE
    )
