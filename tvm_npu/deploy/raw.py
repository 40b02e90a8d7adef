"""Vela's raw format: an .npz with one command stream, its constants and its tensor addresses."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from tir_passes.hardware.accelerator import Region
from tir_passes.support.errors import Refusal
from tvm_npu.backend.build import Build
from tvm_npu.backend.stored_build import StoredBuild
from tvm_npu.runtime.program import NpuStep, Program, TensorAddress

_PADDED_RANK = 6  # Shapes are padded to this rank with leading ones.


def generate_files(built: Build | StoredBuild, name: str) -> dict[str, bytes]:
    if cpu_ops := built.report["cpu_ops"]:
        raise Refusal(
            f"The raw format holds only NPU work, but {len(cpu_ops)} operator(s) run on the CPU, "
            f"first {cpu_ops[0]['op']} "
            f"{cpu_ops[0]['name']!r}: {cpu_ops[0]['reasons'][0]}.\nUse --output-format c, which brings their code."
        )
    return {f"{name}.npz": _encode_program(built.program.merge_state_into_arena())}


def _encode_program(program: Program) -> bytes:
    [step] = program.steps
    assert isinstance(step, NpuStep)
    arrays: dict[str, Any] = {
        "cmd_data": np.frombuffer(step.payload, np.uint8),
        "weight_data": np.frombuffer(program.constants, np.uint8),
        "weight_region": int(Region.CONSTANTS),
        "scratch_region": int(Region.ARENA),
        "scratch_size": program.arena_bytes,
        "scratch_shape": [program.arena_bytes],
        "scratch_fast_region": int(Region.CACHE) if program.cache_bytes else 0,
        "scratch_fast_size": program.cache_bytes,
        "scratch_fast_shape": [program.cache_bytes],
        **_encode_tensor_columns("input", program.inputs),
        **_encode_tensor_columns("output", program.outputs),
        **_encode_tensor_columns("variable", [address for address, _ in program.states]),
        # NumPy drops a byte string's trailing zeros, so readers pad each entry to its size.
        "variable_data": np.array([value.tobytes() for _, value in program.states], np.bytes_),
        "variable_data_size": np.array([value.nbytes for _, value in program.states], np.int64),
    }
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def _encode_tensor_columns(role: str, addresses: Sequence[TensorAddress]) -> dict[str, Any]:
    rank = max([_PADDED_RANK, *(len(address.tensor.shape) for address in addresses)])
    integer_columns = {
        "region": [address.region for address in addresses],
        "offset": [address.offset for address in addresses],
        "elem_size": [np.dtype(address.tensor.dtype).itemsize for address in addresses],
        "shape": [(1,) * (rank - len(address.tensor.shape)) + address.tensor.shape for address in addresses],
    }
    columns = {f"{role}_{key}": np.array(values, np.int64) for key, values in integer_columns.items()}
    return columns | {f"{role}_quantization": [_encode_quantization(address) for address in addresses]}


def _encode_quantization(address: TensorAddress) -> dict[str, Any]:
    """Return the dictionary that NumPy pickles, as for Vela. report.json has the same values unpickled."""
    quantizations = [address.tensor.quantization] if address.tensor.quantization else []
    return {
        "quant_type": "per_tensor",
        "scale": np.array([quantization.scale for quantization in quantizations], np.float32),
        "zero_point": np.array([quantization.zero_point for quantization in quantizations], np.int32),
    }
