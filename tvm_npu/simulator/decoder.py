"""Decodes a driver payload into kernels, transfers and waits by replaying its register writes."""

from collections.abc import Iterator, Mapping

import numpy as np

from tir_passes.hardware.accelerator import HAS_PAYLOAD
from tir_passes.hardware.architecture import Architecture
from tir_passes.hardware.registry import ARCHITECTURES
from tvm_npu.simulator.commands import Command, StreamError, add_error_context
from tvm_npu.simulator.families import get_family

_ACTION_CONFIG, _ACTION_COMMAND_STREAM = 1, 2  # Driver action tags.
_PRODUCTS = {0: "u55", 1: "u65", 2: "u85"}  # By bits 28 to 31 of the configuration word.


def decode_payload(payload: bytes) -> tuple[Architecture, list[Command]]:
    """Return the accelerator named in the header of `payload`, and the commands."""
    architecture, start, end = _parse_header(payload)
    family = get_family(architecture)
    opcodes = family.opcodes
    register_names = {code: name.removeprefix("NPU_SET_") for code, name in opcodes.items() if "_SET_" in name}
    decoder = family.create_decoder(architecture)
    registers = decoder.registers
    commands: list[Command] = []
    for offset, code, value in iterate_instructions(payload, start, end, opcodes):
        if code in register_names:
            registers[register_names[code]] = value
            continue
        name = opcodes[code].removeprefix("NPU_OP_")
        with add_error_context(len(commands), name.lower()):
            if action := decoder.decode_action(name, value):
                commands.append(Command(action, start, offset + 4))
                start = offset + 4
        if name == "STOP":
            return architecture, commands
    raise StreamError("The command stream has no STOP command: it is truncated.")


def iterate_instructions(
    payload: bytes, start: int, end: int, opcodes: Mapping[int, str]
) -> Iterator[tuple[int, int, int]]:
    """Yield (offset, code, value). With a payload word, the parameter is in bits 32 and up of the value."""
    words = zip(range(start, end, 4), np.frombuffer(payload[start:end], "<u4").tolist(), strict=True)
    for offset, word in words:
        code, value = word & 0xFFFF, word >> 16
        if code not in opcodes:
            raise StreamError(f"The payload has the unknown command {code:#06x} at byte {offset}.")
        if code & HAS_PAYLOAD:
            value = value << 32 | next(words, (0, 0))[1]
        yield offset, code, value


def _parse_header(payload: bytes) -> tuple[Architecture, int, int]:
    """Return the accelerator, and the start and end offsets of the command stream."""
    if payload[:4] != b"COP1" or len(payload) % 4:
        raise StreamError(
            "This is not an Ethos-U driver payload: it must start with COP1 and be a multiple of 4 bytes."
        )
    architecture, position = None, 4
    while position < len(payload):
        tag = int.from_bytes(payload[position : position + 4], "little")
        position += 4
        if tag & 0xFF == _ACTION_CONFIG:
            config = int.from_bytes(payload[position : position + 4], "little")
            architecture = ARCHITECTURES.get(f"ethos-{_PRODUCTS.get(config >> 28)}-{1 << (config & 15)}")
            if architecture is None:
                raise StreamError(f"The payload's configuration {config:#010x} is no Ethos-U55, U65 or U85.")
            position += 8
        elif tag & 0xFF == _ACTION_COMMAND_STREAM and architecture:
            end = position + 4 * (tag >> 16 | (tag & 0xFF00) << 8)
            if end > len(payload):
                raise StreamError(f"The payload is truncated: it has {len(payload)} of {end} bytes.")
            return architecture, position, end
    raise StreamError("The payload lacks a configuration or a command stream.")
