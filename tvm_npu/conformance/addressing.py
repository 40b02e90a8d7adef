"""Cases for memory regions, transfers, layouts, strides and the ordering of dependent operations."""

from tir_passes.hardware.accelerator import Op, Region, Rounding
from tir_passes.ir.layers import Scale, Window
from tir_passes.ir.views import View
from tvm_npu.conformance.builder import SMALL_SHAPE, CaseBuilder, SuiteBuilder
from tvm_npu.conformance.windows import add_window_layer

_ROLES = "ifm", "ifm2", "ofm"


def add_memory_cases(suite: SuiteBuilder) -> None:
    """These fail if the firmware's memory map or cache maintenance is wrong."""
    case = suite.add_case("arena-access")
    case.add_layer(Op.MAX_POOL, case.add_map(), case.add_map())
    case = suite.add_case("constants-access")
    case.add_layer(Op.MAX_POOL, case.add_constant_map(), case.add_map())
    case = suite.add_case("transfer")
    case.add_initialized_map(case.generate_values("int8", (1, 1, 272)))
    if suite.system.has_cache:
        case = suite.add_case("cache-access")
        case.add_layer(
            Op.MAX_POOL, case.add_layer(Op.MAX_POOL, case.add_map(), case.add_map(region=Region.CACHE)), case.add_map()
        )


def _add_difference(case: CaseBuilder, **views: View) -> None:
    """Add IFM - IFM2 on `views`, with a dense map for each role that they lack."""
    ifm, ifm2, ofm = (views.get(role) or case.add_map() for role in _ROLES)
    case.add_layer(Op.SUB, ifm, ofm, ifm2=ifm2, scale=Scale(1, 1), rounding=Rounding.NATURAL)


def add_addressing_cases(suite: SuiteBuilder) -> None:
    height, width, depth = SMALL_SHAPE
    for role in _ROLES:
        case = suite.add_case(f"{role}-nhcwb16")
        _add_difference(case, **{role: case.add_map(is_nhcwb16=True)})
        case = suite.add_case(f"{role}-two-tiles")
        for is_nhcwb16 in (False, True):
            _add_difference(case, **{role: case.add_map(is_nhcwb16=is_nhcwb16, wrap_row=3)})
        case = suite.add_case(f"{role}-unaligned-slice")
        _add_difference(case, **{role: case.add_map(shape=(height, 2 * width, depth + 7))[:, ::2, 3 : 3 + depth]})
        case = suite.add_case(f"{role}-transposed-strides")
        _add_difference(case, **{role: case.add_map(shape=(width, height, depth)).transpose((1, 0, 2))})
    for name, mirror in (("rows", (slice(None, None, -1),)), ("columns", (slice(None), slice(None, None, -1)))):
        case = suite.add_case(f"ofm-mirrored-{name}")
        case.add_layer(Op.MAX_POOL, case.add_map(), case.add_map()[mirror])
    for role in _ROLES[:2]:
        case = suite.add_case(f"{role}-in-place")
        _add_difference(case, **dict.fromkeys((role, "ofm"), case.add_map()))
    case = suite.add_case("ifm2-in-constants")
    _add_difference(case, ifm2=case.add_constant_map())
    add_window_layer(suite.add_case("buffered-weights"), Op.CONV, depths=(32, 16), buffers_constants=True)
    case = suite.add_case("buffered-weights-separate-scales")
    add_window_layer(case, Op.CONV, depths=(32, 16), buffers_constants=True, shares_weights=True)
    _add_dependency_cases(suite)


def _add_dependency_cases(suite: SuiteBuilder) -> None:
    case = suite.add_case("block-dependency")  # Each kernel may start before the one whose OFM it reads has finished.
    maps = [case.add_map(shape=(16, 16, 16), is_nhcwb16=True) for _ in range(3)]
    for index in range(3):
        window = Window((3, 3), pad_before=(1, 1))
        weights = case.generate_weights((16, 3, 3, 1), 8, 8)
        ifm, ofm = maps[index], maps[(index + 1) % 3]
        case.add_layer(
            Op.DEPTHWISE, ifm, ofm, min_block_axes="h", window=window, weights=weights, rounding=Rounding.NATURAL
        )
    add_partial_dependency_cases(suite)
    case = suite.add_case("transfer-after-kernel")  # The transfer must wait until the kernel has read its target.
    ifm = case.add_map(shape=(4, 4, 16))
    case.add_layer(Op.MAX_POOL, ifm, case.add_map(shape=ifm.shape))
    case.add_transfer(case.generate_values("int8", ifm.shape).tobytes(), case.storage[ifm.buffer].address)


def add_partial_dependency_cases(suite: SuiteBuilder) -> None:
    """The first blocks of a kernel read the last blocks of the one before, at various distances from its end."""
    case = suite.add_case("block-dependency-stripes")
    for first_row in (4, 6, 8, 9):  # Blocks have from 1 to 4 rows, depending on the NPU.
        rolling_buffer = case.add_map(shape=(12, 8, 16), is_nhcwb16=True, wrap_row=7)
        _add_dependent_pair(case, rolling_buffer[4:], rolling_buffer[first_row:], "h")
    case = suite.add_case("block-dependency-depth-slices")
    for first_channel in (0, 16, 32):
        feature_map = case.add_map(shape=(4, 4, 64), is_nhcwb16=True)
        _add_dependent_pair(case, feature_map[:, :, 16:], feature_map[:, :, first_channel:], "c")
    case = suite.add_case("block-dependency-reshaped")
    for first_row in (0, 2, 4, 5):
        feature_map = case.add_map(shape=(8, 8, 16))
        reshaped = feature_map.try_reshape((8, 16, 8))
        assert reshaped
        _add_dependent_pair(case, feature_map, reshaped[first_row:], "h")


def _add_dependent_pair(case: CaseBuilder, written: View, read: View, min_block_axes: str) -> None:
    """Add a slow convolution into `written`, then a fast pooling of `read`, which would overtake it."""
    height, width, depth = written.shape
    ifm, weights = (
        case.add_map(shape=(height + 2, width + 2, 8)),
        case.generate_weights((depth, 3, 3, 8), 8, 8, limit=3),
    )
    case.add_layer(
        Op.CONV,
        ifm,
        written,
        min_block_axes=min_block_axes,
        window=Window((3, 3)),
        weights=weights,
        rounding=Rounding.NATURAL,
    )
    ofm = case.add_map(shape=(read.shape[0] - 1, *read.shape[1:]))
    case.add_layer(Op.MAX_POOL, read, ofm, min_block_axes=min_block_axes, window=Window((2, 1)))
