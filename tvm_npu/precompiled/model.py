"""The interface that all precompiled formats share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from relay_patterns.ir.tensor import Tensor
from tir_passes.hardware.accelerator import Op
from tir_passes.ir.views import Array
from tvm_npu.simulator import Stream
from tvm_npu.simulator.commands import Dma, Kernel
from tvm_npu.simulator.decoder import decode_payload
from tvm_npu.simulator.memory import Memory
from tvm_npu.simulator.stream import Observer


class InferenceResult(NamedTuple):
    outputs: list[Array]
    softmax_inputs: list[Array]  # Each is a softmax's input, or some of its rows. The last axis holds the classes.


class PrecompiledModel(ABC):
    payloads: Sequence[bytes]
    flash_bytes: int
    arena_bytes: int
    cache_bytes: int
    output_count: int
    cpu_ops: Sequence[dict[str, str]] = ()

    @property
    def accelerator_name(self) -> str:
        return decode_payload(self.payloads[0])[0].name

    @property
    def interface_tensors(self) -> Sequence[Tensor]:
        """The inputs and then the outputs, if the format records their types."""
        return ()

    @property
    @abstractmethod
    def input_names(self) -> list[str]: ...

    @abstractmethod
    def check_inputs(self, inputs: Sequence[ArrayLike]) -> list[Array]:
        """Return `inputs` as arrays. Raise `Refusal` unless they have the model's shapes and types."""

    @abstractmethod
    def run_inference(self, inputs: Sequence[ArrayLike], output_types: Sequence[Tensor] = ()) -> InferenceResult:
        """Run one inference; state persists. `output_types` supplies what the format does not record."""


def list_kernels(stream: Stream) -> list[Kernel]:
    return [command.action for command in stream.commands if isinstance(command.action, Kernel)]


def make_softmax_observer(memory: Memory, softmax_inputs: list[Array]) -> Observer:
    """Return an observer that appends the input of each softmax to `softmax_inputs`.

    Streams have no tensor names, but both compilers start a softmax by subtracting the row maximum into 32 bits.
    """

    def record_softmax_input(kernel: Kernel | Dma, _: Array) -> None:
        if isinstance(kernel, Dma):
            return
        is_row_subtraction = kernel.shape.op == Op.SUB and kernel.ifm2 and kernel.ifm2.shape.c == 1
        if is_row_subtraction and kernel.ifm.ranges and kernel.ifm.dtype.itemsize < kernel.ofm.dtype.itemsize == 4:
            softmax_inputs.append(kernel.ifm.load(memory, np.int64))

    return record_softmax_input
