"""The compiler's only interface to Vela, which it uses as an encoder. Vela 6 removes this Python API."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

from ethosu.vela import api
from ethosu.vela.errors import VelaError
from ethosu.vela.ethos_u55_regs.ethos_u55_regs import cmd0, cmd1
from ethosu.vela.operation import ExplicitScaling
from ethosu.vela.range_set import MemoryAccessSet

from tir_passes.hardware.accelerator import HAS_PAYLOAD
from tir_passes.hardware.architecture import Architecture
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.codegen.stream_limit import STREAM_TOO_LONG_MESSAGE, check_stream_size

__all__ = [
    "ExplicitScaling",
    "api",
    "compress_weights",
    "create_driver_payload",
    "generate_command_words",
    "get_opcode",
]

SHRAM_REGION = 0x103  # The region number of SHRAM as a DMA destination.


def get_opcode(name: str) -> int:
    """Return the low 16 bits of the command word for `name`."""
    return int(cmd0[name].value if name in cmd0.__members__ else cmd1[name].value | HAS_PAYLOAD)


def _to_vela_accelerator(architecture: Architecture) -> Any:
    return api.NpuAccelerator[architecture.name.title().replace("-", "_")]


def generate_command_words(operations: Sequence[Any], architecture: Architecture) -> list[int]:
    with contextlib.redirect_stdout(io.StringIO()):  # Suppress warnings about Vela's unused memory system.
        try:
            return list(api.npu_generate_register_command_stream(operations, _to_vela_accelerator(architecture)))
        except VelaError as error:
            if "command stream size exceeds" in error.data:  # Any other VelaError is a bug in this compiler.
                raise Refusal(STREAM_TOO_LONG_MESSAGE) from error
            raise
        finally:
            MemoryAccessSet.conflicts.cache_clear()  # This unbounded cache would retain objects for every command.


def create_driver_payload(words: Sequence[int], architecture: Architecture) -> bytes:
    check_stream_size(4 * len(words))
    with contextlib.redirect_stdout(io.StringIO()):
        return bytes(api.npu_create_driver_payload(words, _to_vela_accelerator(architecture)))


def get_block_traversal(is_part_kernel_first: bool) -> Any:
    return api.NpuBlockTraversal.PART_KERNEL_FIRST if is_part_kernel_first else api.NpuBlockTraversal.DEPTH_FIRST


def compress_weights(
    architecture: Architecture,
    weights: Array,
    dilation: tuple[int, int],
    ifm_bits: int,
    block_depth: int,
    is_depthwise: bool,
    is_part_kernel_first: bool,
) -> bytes:
    """Reorder and compress the OHWI int16 weights of one core."""
    arguments = dilation[::-1], ifm_bits, block_depth, is_depthwise, get_block_traversal(is_part_kernel_first)
    return bytes(api.npu_encode_weights(_to_vela_accelerator(architecture), weights, *arguments))
