"""The delegate payload that ExecuTorch's Ethos-U runtime reads: a sequence of named, 16-byte aligned blocks."""

import math
import struct
from collections.abc import Mapping, Sequence

import numpy as np

from tvm_npu.runtime.program import NpuStep, Program, TensorAddress

BLOCK_ALIGNMENT = 16
_BLOCK_HEADER = struct.Struct("<16sI?11x")  # The name, the unpadded length, and whether the data is a key.
_RANK = 6


def make_blocks(program: Program) -> dict[str, bytes]:
    """Return the blocks of a stateless program of one command stream, in order."""
    [step] = program.steps
    assert isinstance(step, NpuStep)
    return {
        "vela_bin_stream": b"",
        "cmd_data": step.payload,
        "weight_data": program.constants,
        "scratch_size": struct.pack("<I", program.arena_bytes),
        "inputs": _encode_tensors(program.inputs),
        "outputs": _encode_tensors(program.outputs),
        "vela_end_stream": b"",
    }


def encode_blocks(blocks: Mapping[str, bytes], external_keys: Mapping[str, str]) -> bytes:
    """A block named in `external_keys` holds that key of the program's named data, instead of its own data."""
    parts = []
    for name, data in blocks.items():
        content = external_keys[name].encode() if name in external_keys else data
        header = _BLOCK_HEADER.pack(name.encode(), len(content), name in external_keys)
        parts += [header, content, bytes(-len(content) % BLOCK_ALIGNMENT)]
    return b"".join(parts)


def _encode_tensors(addresses: Sequence[TensorAddress]) -> bytes:
    fields = [len(addresses)]
    for address in addresses:
        shape = (1,) * _RANK + address.tensor.shape  # The runtime checks only the element count.
        fields += [math.prod(shape[: 1 - _RANK]), *shape[1 - _RANK :]]
        fields += [np.dtype(address.tensor.dtype).itemsize, address.offset, address.region]
    return struct.pack(f"<{len(fields)}i", *fields)
