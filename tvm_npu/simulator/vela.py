"""The simulator's only dependencies on Vela: the U55 opcodes and the weight decompressor.

The decompressor calls `exit` on a malformed stream, so it runs in a child process.
"""

from array import array

import numpy as np
from ethosu import mlw_codec
from ethosu.vela.ethos_u55_regs import ethos_u55_regs as regs
from numpy.typing import NDArray

from tir_passes.hardware.accelerator import HAS_PAYLOAD
from tvm_npu.simulator.commands import StreamError
from tvm_npu.support.worker import Worker, WorkerCrashError

U55_OPCODES: dict[int, str] = {code.value: code.name for code in regs.cmd0} | {
    code.value | HAS_PAYLOAD: code.name for code in regs.cmd1
}
_worker = Worker()


def decompress_weights(stream: bytes) -> NDArray[np.int16]:
    """Return the weights in stream order."""
    try:
        return _worker.call_function(_decode_mlw, bytearray(stream))
    except WorkerCrashError:
        raise StreamError("has a malformed weight stream") from None


def _decode_mlw(stream: bytearray) -> NDArray[np.int16]:
    return np.frombuffer(array("h", mlw_codec.decode(stream)), np.int16)
