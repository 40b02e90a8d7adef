"""The interface through which the compiler turns weights and serial records into an NPU's bytes."""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tvm import tirx

from tir_passes.cascader.constants import WeightEncoder
from tir_passes.hardware.architecture import Architecture
from tir_passes.ir.records import Operation


class Encoder(WeightEncoder, Protocol):
    def encode_command_stream(self, function: tirx.PrimFunc) -> bytes:
        """Return the driver payload for a PrimFunc of serial records, with its waits and BLOCKDEP values."""

    def encode_empty_stream(self) -> bytes:
        """Return a driver payload that only stops."""

    def to_vela_objects(self, operations: Sequence[Operation]) -> list[Any] | None:
        """Return the object of Vela's API for each record, or None if the encoder does not use that API."""


_ENCODERS = {  # Imported lazily.
    "u55": "tvm_npu.codegen.u55.encoder:U55Encoder",
    "u85": "tvm_npu.codegen.u85.encoder:U85Encoder",
}


def get_encoder(architecture: Architecture) -> Encoder:
    create_encoder: Callable[[Architecture], Encoder] = pkgutil.resolve_name(_ENCODERS[architecture.family])
    return create_encoder(architecture)
