"""The initial content of a program's state region."""

from typing import NamedTuple

from tvm_npu.runtime.program import Program


class StateFill(NamedTuple):
    offset: int
    byte: int
    size: int


def serialize_initial_state(program: Program) -> bytes:
    image = bytearray(program.state_bytes)
    for address, value in program.states:
        image[address.offset : address.offset + address.nbytes] = value.tobytes()
    return bytes(image)


def get_state_fills(program: Program) -> list[StateFill] | None:
    """Return one fill per state if each starts as one repeated byte, so that no image is stored; else None."""
    fills = []
    for address, value in program.states:
        distinct = set(value.tobytes())
        if len(distinct) > 1:
            return None
        fills += [StateFill(address.offset, byte, address.nbytes) for byte in distinct]
    return fills


def get_reset_fills(program: Program) -> list[StateFill]:
    """What TFLite-Micro's `Reset()` writes: each state's zero point. Neighbours with the same one are merged."""
    fills: list[StateFill] = []
    for address in sorted((address for address, _ in program.states), key=lambda address: address.offset):
        quantization = address.tensor.quantization
        byte = quantization.zero_point & 0xFF if quantization else 0
        start = fills.pop().offset if fills and fills[-1].byte == byte else address.offset
        fills.append(StateFill(start, byte, address.offset + address.nbytes - start))
    return fills
