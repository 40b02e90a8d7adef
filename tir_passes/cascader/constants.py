"""The constants that a kernel reads: its encoded weights, or a constant operand."""

import functools
import hashlib
import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tir_passes.cascader.dataflow import get_byte_range
from tir_passes.cascader.tuning import MIN_SHARED_WEIGHT_COUNT, SAMPLE_WEIGHT_COUNT
from tir_passes.hardware.accelerator import ALIGNMENT
from tir_passes.ir.layers import CpuLayer, Layer, Network, Weights
from tir_passes.ir.views import Role, View
from tir_passes.support.integer_math import ceil_div


@dataclass(frozen=True, eq=False)
class EncodedConstants:
    """The unit of a weight transfer. `weights` and `scales` hold one (offset, length) per core."""

    data: bytes
    weights: tuple[tuple[int, int], ...] = ()
    scales: tuple[tuple[int, int], ...] = ()
    private_scales: bytes = b""  # If layers share `data`, this holds one layer's scales, which are read in place.


class WeightEncoder(Protocol):
    """Encodes a range of a layer's output channels into one stream per core."""

    def get_weight_order(self, layer: Layer, channels: range, block_depth: int) -> Hashable:
        """Return all that the streams depend on, other than `layer.weights` and `channels`."""

    def encode_weights(self, layer: Layer, channels: range, block_depth: int) -> Sequence[bytes]: ...

    def encode_scales(self, layer: Layer, channels: range, block_depth: int) -> Sequence[bytes]: ...


def pad_to_alignment(data: bytes) -> bytes:
    return data + bytes(-len(data) % ALIGNMENT)


def find_constant_operand(layer: Layer) -> View | None:
    """Return the constant input that may be buffered in SRAM, if any."""
    constants = [view for view in layer.inputs if view.buffer.role == Role.CONSTANT]
    return constants[-1] if constants and not layer.weights else None


def serialize_operand(view: View) -> bytes:
    """Return the buffer's bytes from the first to the last byte of `view`, padded to ALIGNMENT."""
    assert view.buffer.data is not None
    return pad_to_alignment(
        np.ascontiguousarray(view.buffer.data).reshape(-1).view(np.uint8)[slice(*get_byte_range(view))].tobytes()
    )


class ConstantCache:
    """Caches encoded constants across plans and layers."""

    def __init__(self, encoder: WeightEncoder, network: Network) -> None:
        self._encoder = encoder
        self._streams: dict[object, Sequence[bytes]] = {}
        self._encoded: dict[object, EncodedConstants] = {}
        self._get_digest = functools.cache(_hash_weights)
        weighted = (layer.weights for layer in network.layers if isinstance(layer, Layer) and layer.weights)
        self._use_counts = Counter(
            self._get_digest(weights) for weights in weighted if weights.values.size >= MIN_SHARED_WEIGHT_COUNT
        )

    def get_shared_digest(self, layer: Layer | CpuLayer) -> bytes | None:
        """Return the digest of the weights if other layers share them, as in an unrolled loop, else None."""
        digest = self._get_digest(layer.weights) if isinstance(layer, Layer) and layer.weights else b""
        return digest if self._use_counts[digest] > 1 else None

    def encode_layer(self, layer: Layer, channels: range, block_depth: int) -> EncodedConstants | None:
        if operand := find_constant_operand(layer):
            if operand not in self._encoded:
                self._encoded[operand] = EncodedConstants(serialize_operand(operand))
            return self._encoded[operand]
        if not layer.weights:
            return None
        encoding_key = channels, self._encoder.get_weight_order(layer, channels, block_depth)
        if (layer.weights, encoding_key) not in self._encoded:
            content_key = self._get_digest(layer.weights), encoding_key
            if content_key not in self._streams:
                self._streams[content_key] = [
                    pad_to_alignment(stream) for stream in self._encoder.encode_weights(layer, channels, block_depth)
                ]
            weights, scales = (
                self._streams[content_key],
                [pad_to_alignment(stream) for stream in self._encoder.encode_scales(layer, channels, block_depth)],
            )
            if self.get_shared_digest(layer):
                encoded = EncodedConstants(
                    b"".join(weights), _compute_spans(weights), _compute_spans(scales), b"".join(scales)
                )
            else:
                encoded = EncodedConstants(
                    b"".join([*weights, *scales]),
                    _compute_spans(weights),
                    _compute_spans(scales, sum(map(len, weights))),
                )
            self._encoded[layer.weights, encoding_key] = encoded
        return self._encoded[layer.weights, encoding_key]

    def estimate_bytes(self, layer: Layer) -> int:
        """Estimate the encoded size of all constants of `layer` from a sample of its channels."""
        depth = layer.ofm.shape[2]
        step = (
            min(ceil_div(layer.weights.values.size, SAMPLE_WEIGHT_COUNT), ceil_div(depth, 16)) if layer.weights else 1
        )
        sample = range(0, depth, step)
        encoded = self.encode_layer(layer, sample, 32)
        return len(encoded.data) * depth // len(sample) if encoded else 0


def _hash_weights(weights: Weights) -> bytes:
    return hashlib.sha1(repr(weights.values.shape).encode() + weights.values.astype(np.int16).tobytes()).digest()


def _compute_spans(streams: Sequence[bytes], start: int = 0) -> tuple[tuple[int, int], ...]:
    lengths = [len(stream) for stream in streams]
    return tuple(zip(itertools.accumulate(lengths, initial=start), lengths, strict=False))
