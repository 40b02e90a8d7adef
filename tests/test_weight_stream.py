import numpy as np
import pytest
from ethosu import mlw_codec

from tvm_npu.codegen.weight_stream import benefits_from_palette, compress_weight_stream


def make_weights(deviation, zero_fraction, count, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.normal(0, deviation, count).round().clip(-255, 255) * (rng.random(count) >= zero_fraction)).astype("i2")


@pytest.mark.parametrize("deviation", [0, 1, 6, 30, 80, 400])
@pytest.mark.parametrize("zero_fraction", [0, 0.5, 0.97])
def test_vela_decodes_stream(deviation, zero_fraction):
    parts = [make_weights(deviation, zero_fraction, 64 * 300), make_weights(20, 1, 192), make_weights(3, 0, 64)]
    for weights in (np.concatenate(parts), parts[0][:64]):
        stream = compress_weight_stream(weights)
        assert len(stream) % 16 == 0 and mlw_codec.decode(bytearray(stream)) == weights.tolist()


def test_padded_depth_is_smaller_than_with_vela():
    weights = make_weights(30, 0, 2304 * 8).reshape(8, -1)
    weights[:, -128:] = 0
    assert len(compress_weight_stream(weights.reshape(-1))) < 0.95 * len(mlw_codec.encode(weights.reshape(-1).tolist()))


def test_only_clustered_weights_benefit_from_palette():
    weights = make_weights(30, 0, 8192)
    assert benefits_from_palette(weights // 16 * 16) and not benefits_from_palette(weights)
