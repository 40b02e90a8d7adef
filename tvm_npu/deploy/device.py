"""Runs the generated C of compiled models on an emulated Cortex-M55, through its public API."""

import contextlib
import itertools
import struct
import tempfile
from collections.abc import Iterator, Sequence
from enum import IntFlag
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from tir_passes.ir.views import Array
from tvm_npu.backend.compilation import Compilation
from tvm_npu.deploy import qemu
from tvm_npu.deploy.c import CModel
from tvm_npu.deploy.c_text import render_directory
from tvm_npu.runtime.executor import check_inputs
from tvm_npu.support.files import write_files

_COMPILER_FLAGS = "-std=c99 -I. -DTVMGEN_CUSTOM_REGION_CONFIG -DTVMGEN_CONCURRENT_INPUT -c"
_LINK_FLAGS = "-nostartfiles -T an547.ld -o firmware.elf"
_BUFFER_PADDING_BYTES = 1024  # Covers the guard bytes and alignment of one buffer.


class RunFlags(IntFlag):
    RESET = 1
    CALLER_POOLS = 2  # Use caller-allocated pools, which all models in an image share.
    MAPPED = 4  # Use the tensors in the arena, and the callback for a streamed input.


# Successive runs cycle through these ways of calling a model.
_CALLING_MODES = (RunFlags(0), RunFlags.CALLER_POOLS | RunFlags.MAPPED, RunFlags.CALLER_POOLS, RunFlags.MAPPED)


class DeviceRunner:
    """Runs one model of an image. `instruction_count` and `stack_bytes` measure the CPU in the last run."""

    def __init__(self, connection: qemu.QemuConnection, model_index: int, model: CModel) -> None:
        self._connection, self._model_index, self._model = connection, model_index, model
        self.program = model.program
        self._calling_modes = itertools.cycle(_CALLING_MODES)
        self._pending_flags = RunFlags(0)
        self.instruction_count = self.stack_bytes = 0

    def reset(self) -> None:
        self._pending_flags = RunFlags.RESET

    def run(self, *inputs: ArrayLike, calling_mode: RunFlags | None = None) -> list[Array]:
        connection, model = self._connection, self._model
        input_bytes = b"".join(
            x.tobytes() for x in check_inputs([io_tensor.tensor for io_tensor in model.inputs], inputs)
        )
        flags = (next(self._calling_modes) if calling_mode is None else calling_mode) | self._pending_flags
        self._pending_flags = RunFlags(0)
        connection.send_bytes(struct.pack("<2I", self._model_index, flags) + input_bytes)
        connection.serve_streams(model.system.architecture)
        status, self.stack_bytes, ticks = connection.receive_struct("<iIQ")
        self.instruction_count = round(ticks * qemu.INSTRUCTIONS_PER_TICK)
        inputs_after_run, outputs = (
            connection.receive_bytes(len(input_bytes)),
            [connection.receive_bytes(io_tensor.size) for io_tensor in model.outputs],
        )
        if status:
            raise qemu.DeviceError(f"The model's run function returned status {status}.")
        has_mapped_inputs = RunFlags.MAPPED in flags and any(io_tensor.is_in_arena for io_tensor in model.inputs)
        if inputs_after_run != input_bytes and not has_mapped_inputs:
            raise qemu.DeviceError("The model's run function modified the caller's input buffers.")
        tensors = (io_tensor.tensor for io_tensor in model.outputs)
        return [np.frombuffer(data, x.dtype).reshape(x.shape) for data, x in zip(outputs, tensors, strict=True)]


@contextlib.contextmanager
def launch_on_qemu(
    *compilations: Compilation,
    compiler: str = qemu.DEFAULT_COMPILER,
    optimization: str = "-O2",
    extra_flags: Sequence[str] = (),
) -> Iterator[list[DeviceRunner]]:
    """Builds one image of all the models, and boots it. `compiler` compiles every source, and GCC links."""
    qemu.require_tools()
    models = [
        CModel(compilation.program, f"model{model_index}") for model_index, compilation in enumerate(compilations)
    ]
    buffers = [_get_buffer_sizes(model) for model in models]
    sources = render_directory(
        "qemu",
        models=models,
        buffer_count=max(map(len, buffers)),
        memory_bytes=max(sum(sizes) + _BUFFER_PADDING_BYTES * (len(sizes) + 1) for sizes in buffers),
    )
    for model in models:
        sources |= model.render_sources()
    with tempfile.TemporaryDirectory(prefix="tvm-npu-") as directory:
        write_files(Path(directory), sources)
        c_files = [name for name in sources if name.endswith(".c")]
        flags = [*_COMPILER_FLAGS.split(), optimization, *extra_flags]
        qemu.compile_firmware([*flags, *c_files], Path(directory), compiler)
        object_files = [name.removesuffix(".c") + ".o" for name in c_files]
        qemu.compile_firmware([*_LINK_FLAGS.split(), *object_files, "-lm"], Path(directory))
        with qemu.launch_image(Path(directory, "firmware.elf")) as connection:
            yield [DeviceRunner(connection, model_index, model) for model_index, model in enumerate(models)]


def _get_buffer_sizes(model: CModel) -> Sequence[int]:
    return [
        model.program.arena_bytes,
        model.program.cache_bytes,
        *(io_tensor.size for io_tensor in model.inputs + model.outputs),
    ]
