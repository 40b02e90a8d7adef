"""Space, depth and batch shuffles, each expressed as reshape, transpose, reshape."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Reshape, Transpose
from relay_patterns.qdq import layers
from relay_patterns.qdq.builder import QdqBuilder
from relay_patterns.shapes import Permutation, invert_permutation


class BlockShuffle(NamedTuple):
    """Reshape a channels-last tensor to `split_shape`, transpose by `order`, reshape to `shape`."""

    split_shape: tuple[int, ...]
    order: Permutation
    shape: tuple[int, ...]

    def apply_to_tensor(self, x: Tensor, apply_op: Callable[[Operator, Tensor], Tensor]) -> Tensor:
        for op in (Reshape(self.split_shape), Transpose(self.order), Reshape(self.shape)):
            x = apply_op(op, x)
        return x


def decompose_depth_to_space(shape: Sequence[int], block_size: int, channel_major: bool = False) -> BlockShuffle:
    """Decompose depth-to-space. `channel_major` selects the CRD order of PyTorch instead of DCR."""
    n, h, w, c = shape
    c //= block_size * block_size
    if channel_major:
        return BlockShuffle(
            (n, h, w, c, block_size, block_size), (0, 1, 4, 2, 5, 3), (n, h * block_size, w * block_size, c)
        )
    return BlockShuffle(
        (n, h, w, block_size, block_size, c), (0, 1, 3, 2, 4, 5), (n, h * block_size, w * block_size, c)
    )


def decompose_space_to_depth(shape: Sequence[int], block_size: int, channel_major: bool = False) -> BlockShuffle:
    n, h, w, c = shape
    h, w = h // block_size, w // block_size
    order = (0, 1, 3, 5, 2, 4) if channel_major else (0, 1, 3, 2, 4, 5)
    return BlockShuffle((n, h, block_size, w, block_size, c), order, (n, h, w, block_size * block_size * c))


def build_nchw_shuffle(
    builder: QdqBuilder, x: Tensor, block_size: int, *, to_space: bool, channel_major: bool
) -> Tensor:
    """Build depth-to-space or its inverse for an NCHW tensor, in NHWC so that adjacent layers stay in NHWC."""
    x = layers.build_transpose(builder, x, (0, 2, 3, 1))
    shuffle = (decompose_depth_to_space if to_space else decompose_space_to_depth)(x.shape, block_size, channel_major)
    return layers.build_transpose(builder, shuffle.apply_to_tensor(x, builder.apply_op), (0, 3, 1, 2))


def decompose_space_to_batch(shape: Sequence[int], block_shape: Sequence[int]) -> BlockShuffle:
    trailing_shape = shape[len(block_shape) + 1 :]
    spatial_shape = [size // block_size for size, block_size in zip(shape[1:], block_shape, strict=False)]
    split_shape = (shape[0], *itertools.chain(*zip(spatial_shape, block_shape, strict=True)), math.prod(trailing_shape))
    return BlockShuffle(
        split_shape,
        _compute_blocks_first_order(len(block_shape)),
        (shape[0] * math.prod(block_shape), *spatial_shape, *trailing_shape),
    )


def decompose_batch_to_space(shape: Sequence[int], block_shape: Sequence[int]) -> BlockShuffle:
    batch, spatial_shape, trailing_shape = (
        shape[0] // math.prod(block_shape),
        shape[1 : len(block_shape) + 1],
        shape[len(block_shape) + 1 :],
    )
    output_spatial_shape = [size * block_size for size, block_size in zip(spatial_shape, block_shape, strict=True)]
    split_shape = (*block_shape, batch, *spatial_shape, math.prod(trailing_shape))
    return BlockShuffle(
        split_shape,
        invert_permutation(_compute_blocks_first_order(len(block_shape))),
        (batch, *output_spatial_shape, *trailing_shape),
    )


def _compute_blocks_first_order(spatial_rank: int) -> Permutation:
    """Return the permutation (batch, y, block y, x, block x, rest) -> (block y, block x, batch, y, x, rest)."""
    return *range(2, 2 * spatial_rank + 1, 2), 0, *range(1, 2 * spatial_rank + 2, 2)
