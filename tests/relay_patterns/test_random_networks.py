"""Random mixtures of arithmetic and layout operators, which test interactions between rewrites."""

import pytest

from tests.models import assert_exact
from tests.relay_patterns.test_addressing import TO_NCHW, TO_NHWC, UniformNetworkBuilder


def generate_random_network(seed, size=10):
    builder = UniformNetworkBuilder((1, 6, 8, 8), zero_point=[-9, -128][seed % 2], seed=seed)
    rng, feature_maps = builder.rng, [builder.x]

    def pick_recent(tensors):
        return tensors[-min(int(rng.geometric(0.6)), len(tensors))]

    def pick_compatible(x, axes):
        return pick_recent([y for y in feature_maps if builder.get_shape(y)[axes] == builder.get_shape(x)[axes]])

    def apply_in_nchw(function, *operands):
        return builder.add_transpose(function(*(builder.add_transpose(x, TO_NCHW) for x in operands)), TO_NHWC)

    def sample_padding():
        return [rng.integers(0, 2, 2).tolist() for _ in range(2)]

    def add_shuffle(x):
        n, h, w, c = builder.get_shape(x)
        return builder.add_reshape(
            builder.add_transpose(builder.add_reshape(x, (n, h, w, 2 - c % 2, -1)), [0, 1, 2, 4, 3]), (n, h, w, c)
        )

    def add_requantize(x):
        scale, zero_point = [(0.05, [119, 0][seed % 2]), (0.08, 100)][rng.integers(2)]
        unsigned = builder.add_op("QUANTIZE", [x], builder.add_tensor(builder.get_shape(x), "uint8", scale, zero_point))
        return builder.add_op("QUANTIZE", [unsigned], builder.add_tensor_like(x))

    def add_residual(x):
        return builder.add_elementwise(
            "ADD", builder.add_conv(x, builder.get_shape(x)[3] + 3), builder.add_pad(x, [[0, 0]] * 3 + [[0, 3]])
        )

    def add_gather(x):
        channels = rng.integers(0, builder.get_shape(x)[3], 8).tolist()
        return builder.add_op(
            "GATHER",
            [x, builder.add_constant(channels)],
            builder.add_tensor_like(x, (*builder.get_shape(x)[:3], 8)),
            axis=3,
        )

    steps = [
        lambda x: builder.add_conv(x, int(rng.choice([4, 8, 16]))),
        lambda x: builder.add_conv(builder.add_pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), size=3),
        lambda x: builder.add_pad(x, [[0, 0], *sample_padding(), [0, 0]]),
        lambda x: apply_in_nchw(lambda y: builder.add_pad(y, [[0, 0], [0, 0], *sample_padding()]), x),
        lambda x: builder.add_pool(
            str(rng.choice(["MAX_POOL_2D", "AVERAGE_POOL_2D"])), x, min(3, *builder.get_shape(x)[1:3])
        ),
        lambda x: builder.add_concat(x, pick_compatible(x, slice(3))),
        lambda x: builder.add_concat(pick_compatible(x, slice(2, 4)), x, axis=1),
        lambda x: apply_in_nchw(lambda a, b: builder.add_concat(a, b, axis=1), pick_compatible(x, slice(3)), x),
        lambda x: apply_in_nchw(lambda a, b: builder.add_elementwise("SUB", a, b), x, pick_compatible(x, slice(4))),
        lambda x: builder.add_elementwise(str(rng.choice(["HARD_SWISH", "RELU", "RELU6"])), x),
        lambda x: x if builder.get_shape(x)[3] % 2 else builder.split_in_half(x)[rng.integers(2)],
        lambda x: builder.add_op(
            "REVERSE_V2", [x, builder.add_constant([int(rng.integers(1, 4))])], builder.add_tensor_like(x)
        ),
        lambda x: builder.add_transpose(x, [0, 2, 1, 3]),
        *(add_shuffle, add_requantize, add_residual, add_gather),
    ]
    for _ in range(size):
        feature_maps.append(steps[rng.integers(len(steps))](pick_recent(feature_maps)))
    return builder.serialize_model(*dict.fromkeys([feature_maps[-1], feature_maps[rng.integers(1, len(feature_maps))]]))


@pytest.mark.parametrize("seed", range(30))
def test_random_network_is_exact(seed):
    accelerator = ["ethos-u55-32", "ethos-u55-256", "ethos-u65-512"][seed % 3]
    assert_exact(
        generate_random_network(seed), accelerator, cpu=False, runs=1, optimise=["Performance", "Size"][seed // 2 % 2]
    )
