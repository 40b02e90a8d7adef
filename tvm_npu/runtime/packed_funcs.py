"""The functions that Relax VM executables call, in destination-passing style.

Exported libraries store their names, so a function's name and arguments cannot change.
"""

import base64
import functools
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tir_passes.hardware.accelerator import Region
from tir_passes.ir.views import Array
from tvm_npu.runtime.executor import ProgramRunner
from tvm_npu.runtime.serialization import deserialize_value
from tvm_npu.simulator import RawNetwork, Stream

_CACHED_STREAM_COUNT = 256  # Decoding and checking a stream takes longer than running it.


def get_global_name(function: Callable[..., None]) -> str:
    return f"tvm_npu.{function.__name__}"


def write_tensors(memory: Any, offsets: Any, *tensors: Any) -> None:
    """Copy `memory` to the last of `tensors`, with the others stored at `offsets`."""
    *values, result = tensors
    data = memory.numpy()
    for offset, value in zip(offsets.numpy(), values, strict=True):
        array = value.numpy()
        np.ndarray(array.shape, array.dtype, data, offset)[...] = array
    result.copyfrom(data)


def read_tensors(memory: Any, offsets: Any, *results: Any) -> None:
    data = memory.numpy()
    for offset, result in zip(offsets.numpy(), results, strict=True):
        result.copyfrom(np.ndarray(tuple(result.shape), str(result.dtype), data, offset))


def run_stream(memory: Any, layout: Any, payload: Any, constants: Any, result: Any) -> None:
    """Simulate `payload`. Each row of `layout` is the region, offset and size of one part of `memory`."""
    data = memory.numpy()
    regions = {region: data[offset : offset + size] for region, offset, size in layout.numpy().tolist()}
    _decode_stream(payload.numpy().tobytes()).run(regions | {Region.CONSTANTS: constants.numpy()})
    result.copyfrom(data)


def run_program(encoded: str, *tensors: Any) -> None:
    """Run the base64 program of a `RunCodegen` stub. `tensors` holds its inputs, then its outputs."""
    runner = _load_program(str(encoded))
    input_count = len(runner.program.inputs)
    _copy_results(runner.run(*(x.numpy() for x in tensors[:input_count])), tensors[input_count:])


def run_region(encoded: Any, *tensors: Any) -> None:
    """Run a network in raw format, as libraries of format version 1 do."""
    network = _load_network(encoded.numpy().tobytes())
    inputs, outputs = tensors[: len(network.inputs)], tensors[len(network.inputs) :]
    _copy_results(network.run([x.numpy() for x in inputs], [str(x.dtype) for x in outputs]), outputs)


def _copy_results(results: Sequence[Array], outputs: Sequence[Any]) -> None:
    for output, result in zip(outputs, results, strict=True):
        output.copyfrom(result.reshape(tuple(output.shape)))


@functools.lru_cache(maxsize=_CACHED_STREAM_COUNT)
def _decode_stream(payload: bytes) -> Stream:
    return Stream(payload)


@functools.lru_cache(maxsize=_CACHED_STREAM_COUNT)
def _load_program(encoded: str) -> ProgramRunner:
    return ProgramRunner(deserialize_value(base64.b64decode(encoded)))


@functools.lru_cache(maxsize=_CACHED_STREAM_COUNT)
def _load_network(encoded: bytes) -> RawNetwork:
    return RawNetwork.load(io.BytesIO(encoded))
