import numpy as np
import pytest

from tests.models import build_model
from tests.tir_passes.networks import build_bottleneck_model
from tir_passes.memory.allocator import AllocationRequest, allocate_buffers
from tir_passes.memory.live_range import LiveRange, sum_live_bytes


def get_peak_address(allocations):
    return max(segment.offset + segment.live_range.size for segments in allocations for segment in segments)


def make_row_live_range(start, filled, drained, end, row_count, row_bytes):
    """Return a range whose rows are written from `start` to `filled` and freed from `drained` to `end`."""
    steps = np.arange(start, end)
    high = np.minimum(row_count, -(-row_count * (steps - start + 1) // (filled - start + 1)))
    low = np.maximum(0, row_count * (steps - drained) // (end - drained))
    return LiveRange(start, np.minimum(low, high) * row_bytes, high * row_bytes)


@pytest.mark.parametrize("seed", range(20))
def test_live_bytes_do_not_overlap(seed):
    rng = np.random.default_rng(seed)
    requests = []
    for _ in range(25):
        start, filled, drained, end = np.cumsum([rng.integers(30), *rng.integers(1, 6, 3)]).tolist()
        row_count, row_bytes = rng.integers(1, 12), int(rng.integers(1, 60))
        requests.append(
            AllocationRequest(
                make_row_live_range(start, filled, drained, end, row_count, row_bytes), 0, row_bytes * rng.integers(2)
            )
        )
    allocations = allocate_buffers(requests)
    use_counts = np.zeros((50, get_peak_address(allocations)), int)
    for segment in (segment for segments in allocations for segment in segments):
        assert segment.offset % 16 == 0
        for step, (low, high) in enumerate(
            zip(segment.live_range.low, segment.live_range.high, strict=True), segment.live_range.start
        ):
            use_counts[step, segment.offset + low : segment.offset + high] += 1
    assert use_counts.max() == 1
    assert use_counts.sum() == sum_live_bytes([request.live_range for request in requests]).sum()


def test_output_reuses_freed_input_rows():
    source, result = make_row_live_range(0, 0, 1, 11, 10, 160), make_row_live_range(1, 10, 11, 12, 10, 160)
    assert get_peak_address(allocate_buffers([AllocationRequest(source), AllocationRequest(result)])) == 11 * 160


def test_splitting_buffers_lowers_peak_address():
    chain = [make_row_live_range(10 * i, 10 * i + 9, 10 * i + 10, 10 * i + 20, 10, 160) for i in range(3)]
    assert get_peak_address(allocate_buffers([AllocationRequest(live_range) for live_range in chain])) == 12 * 160
    assert (
        get_peak_address(allocate_buffers([AllocationRequest(live_range, row_bytes=160) for live_range in chain]))
        == 11 * 160
    )


@pytest.mark.parametrize("side", [32, 64])
def test_allocation_is_within_3_percent_of_live_bytes(side):
    plan = build_model(build_bottleneck_model(side, 4), sram_budget="min").compilation.plan
    assert plan.sram_bytes <= 1.03 * sum_live_bytes([allocation.live_range for allocation in plan.allocations]).max()
