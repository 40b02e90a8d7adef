import pytest

from tests.relay_patterns.ops import windows
from tests.relay_patterns.ops.windows import TYPES, add_resize

NEAREST, BILINEAR = "RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR"


@pytest.mark.parametrize("dtype", TYPES)
def test_random_resizing(dtype):
    windows.assert_random_exact(windows.add_random_resize, dtype, count=4)


CASES = {
    "nearest x2": lambda builder: add_resize(builder, NEAREST, (1, 5, 6, 20), (10, 12)),
    "nearest x3": lambda builder: add_resize(builder, NEAREST, (1, 5, 6, 4), (15, 18), "centred"),
    "nearest x10": lambda builder: add_resize(builder, NEAREST, (1, 3, 3, 4), (30, 30)),
    "nearest to a smaller size": lambda builder: add_resize(builder, NEAREST, (1, 9, 8, 4), (3, 4)),
    "bilinear x2 centred": lambda builder: add_resize(builder, BILINEAR, (1, 6, 7, 24), (12, 14), "centred"),
    "bilinear x4 centred": lambda builder: add_resize(builder, BILINEAR, (1, 4, 4, 4), (16, 16), "centred", "uint8"),
    "bilinear x16 aligned": lambda builder: add_resize(builder, BILINEAR, (1, 3, 3, 4), (33, 33), "aligned", "uint8"),
    "bilinear x3": lambda builder: add_resize(builder, BILINEAR, (1, 4, 5, 4), (12, 15), "centred"),
    "bilinear 8 to 16 aligned": lambda builder: add_resize(builder, BILINEAR, (1, 8, 8, 4), (16, 16), "aligned"),
    "bilinear halving": lambda builder: add_resize(builder, BILINEAR, (1, 8, 8, 4), (4, 4), "centred", "int16"),
    "bilinear from one pixel": lambda builder: add_resize(builder, BILINEAR, (1, 1, 1, 20), (9, 9), "aligned", "uint8"),
    "bilinear to the same size": lambda builder: add_resize(builder, BILINEAR, (1, 3, 3, 2), (3, 3), "aligned"),
}


@pytest.mark.parametrize("name", CASES)
def test_resize_ratios(name):
    windows.assert_case_exact(CASES, name)


@pytest.mark.parametrize(("dtype", "reason"), [("uint8", "interpolates in float32"), ("int16", "steps of 1/1048576")])
def test_high_precision_interpolation_falls_back(dtype, reason):
    windows.assert_cpu_fallback(
        lambda builder: add_resize(builder, BILINEAR, (1, 4, 5, 4), (12, 15), dtype=dtype), reason
    )
