"""Nearest resizing selects the same elements as TVM's own kernel."""

import numpy as np
import pytest
import tvm
from tvm import te, topi

from tests.frontends.relay.modules import RelayModuleBuilder
from tvm_npu.frontends.relay.reader import import_relay
from tvm_npu.runtime.executor import GraphRunner


def resize_in_tvm(x, size, options):
    data = te.placeholder(x.shape, "int8")
    resized = topi.image.resize2d(data, [0.0] * 4, size, **options)
    result = tvm.runtime.empty((*x.shape[:2], *size), "int8")
    tvm.tirx.build(te.create_prim_func([data, resized]), target="llvm")(tvm.runtime.tensor(x), result)
    return result.numpy()


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize(
    "convention", ["asymmetric", "align_corners", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn"]
)
def test_nearest_resize_matches_tvm(convention, rounding):
    options = {"method": "nearest_neighbor", "coordinate_transformation_mode": convention, "rounding_method": rounding}
    # These sizes put positions within float32 rounding of an integer or a tie, and leave one axis unchanged.
    for shape, size in [((14, 21), (18, 27)), ((20, 6), (6, 6)), ((2, 14), (28, 46))]:
        x = np.arange(np.prod(shape)).astype(np.int8).reshape(1, 1, *shape)
        module = RelayModuleBuilder()
        resized = module.add_call(
            "image.resize2d", module.add_input(x.shape), size=list(size), layout="NCHW", **options
        )
        [actual] = GraphRunner(import_relay(module.serialize_model(resized))).run(x)
        np.testing.assert_array_equal(actual, resize_in_tvm(x, size, options), err_msg=str(size))
