"""The decoder, the limits and the arithmetic of each NPU family, by `Architecture.family`."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from tir_passes.hardware.architecture import Architecture
from tvm_npu.simulator.commands import Dma, Kernel
from tvm_npu.simulator.memory import Array, Memory
from tvm_npu.simulator.registers import RegisterDecoder
from tvm_npu.simulator.weights import Scales, Weights


class Executor[K: Kernel](Protocol):
    def __call__(self, kernel: K, memory: Memory) -> Array:
        """Store the OFM of `kernel`, and return it."""

    def read_constants(self, kernel: K, memory: Memory) -> tuple[Weights, Scales]:
        """Decode the weights and scales of a convolution or depthwise convolution."""


class Family[K: Kernel](NamedTuple):
    opcodes: Mapping[int, str]
    create_decoder: Callable[[Architecture], RegisterDecoder]
    find_violations: Callable[[Architecture, K | Dma], Iterator[str]]
    create_executor: Callable[[], Executor[K]]


_FAMILIES = {  # Imported lazily.
    "u55": "tvm_npu.simulator.u55.family:FAMILY",
    "u85": "tvm_npu.simulator.u85.family:FAMILY",
}


def get_family(architecture: Architecture) -> Family[Any]:
    family: Family[Any] = pkgutil.resolve_name(_FAMILIES[architecture.family])
    return family
