"""A model in Vela's raw format, which records neither ranks nor signedness outside its pickled entries."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from relay_patterns.ir.tensor import Tensor
from relay_patterns.limits import MAX_BUFFER_BYTES, check_count
from tir_passes.hardware.accelerator import Region
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.precompiled.model import InferenceResult, PrecompiledModel, list_kernels, make_softmax_observer
from tvm_npu.simulator import RawNetwork
from tvm_npu.simulator.memory import FeatureMap, Memory
from tvm_npu.simulator.raw import RawTensor


class RawModel(PrecompiledModel):
    def __init__(self, network: RawNetwork) -> None:
        if any(size < 0 for size in network.sizes.values()):
            raise Refusal(f"The network declares the region sizes {dict(network.sizes)}. Compile it again.")
        check_count("bytes of scratch memory", sum(network.sizes.values()), MAX_BUFFER_BYTES)
        self._network = network
        self.payloads, self.output_count = [network.payload], len(network.outputs)
        self.flash_bytes = len(network.payload) + len(network.constants)
        self.cache_bytes = network.sizes.get(Region.CACHE, 0)
        self.arena_bytes = sum(network.sizes.values()) - self.cache_bytes

    @property
    def input_names(self) -> list[str]:
        return [f"arr_{index}" for index in range(len(self._network.inputs))]

    def check_inputs(self, inputs: Sequence[ArrayLike]) -> list[Array]:
        arrays = [np.asarray(value) for value in inputs]
        actual = [_describe_type(array.shape, array.itemsize) for array in arrays]
        expected = [_describe_type(tensor.shape, tensor.element_bytes) for tensor in self._network.inputs]
        if actual != expected or any(array.dtype.kind not in "iub" for array in arrays):
            actual_types = ", ".join(f"{array.dtype.name}{list(array.shape)}" for array in arrays)
            raise Refusal(
                f"The network takes {', '.join(expected)}, not {actual_types}. Give quantized arrays of those shapes; "
                "leading axes of size 1 are optional."
            )
        return [array.astype(array.dtype.name, copy=False) for array in arrays]  # Convert to native byte order.

    def run_inference(self, inputs: Sequence[ArrayLike], output_types: Sequence[Tensor] = ()) -> InferenceResult:
        network, softmax_inputs = self._network, list[Array]()
        observer = make_softmax_observer(self._memory, softmax_inputs)
        outputs = network.run(self.check_inputs(inputs), self._output_dtypes, self._memory, observer)
        for index, (array, tensor) in enumerate(zip(outputs, output_types, strict=False)):
            if (array.size, array.nbytes) == (tensor.size, tensor.nbytes):
                outputs[index] = array.view(tensor.dtype).reshape(tensor.shape)
        return InferenceResult(outputs, softmax_inputs)

    @functools.cached_property
    def _memory(self) -> Memory:
        """A variable without a recorded value starts at the zero point with which the stream reads it."""
        network = self._network
        readers = [feature_map for kernel in list_kernels(network.stream) for feature_map in kernel.inputs]
        zero_points = (
            (reader.zero_point for reader in readers if _is_accessed_by(tensor, reader)) for tensor in network.variables
        )
        return network.create_memory([next(filter(None, candidates), 0) for candidates in zero_points])

    @functools.cached_property
    def _output_dtypes(self) -> list[str]:
        """An output is unsigned if the last kernel that writes it has an unsigned OFM."""
        writers = [kernel.ofm for kernel in reversed(list_kernels(self._network.stream))]
        return [
            f"<{next((ofm.dtype.kind for ofm in writers if _is_accessed_by(tensor, ofm)), 'i')}{tensor.element_bytes}"
            for tensor in self._network.outputs
        ]


def _is_accessed_by(tensor: RawTensor, feature_map: FeatureMap) -> bool:
    return (
        tensor.span is not None
        and feature_map.dtype.itemsize == tensor.element_bytes
        and any(area.span.overlaps_span(tensor.span) for area in feature_map.ranges)
    )


def _describe_type(shape: tuple[int, ...], element_bytes: int) -> str:
    significant_axes = [size for axis, size in enumerate(shape) if math.prod(shape[: axis + 1]) != 1]
    return f"{8 * element_bytes}-bit integers {significant_axes or [1]}"
