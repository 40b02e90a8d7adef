"""The Ethos-U85 command words, and a writer that omits register writes that change nothing."""

import struct
from collections.abc import Mapping
from enum import IntEnum

from tir_passes.hardware.accelerator import HAS_PAYLOAD
from tir_passes.hardware.u85.config import ID_WORD, U85Config
from tvm_npu.codegen.stream_limit import check_stream_size

# The driver's actions.
_CONFIG, _COMMAND_STREAM, _NO_OPERATION = 0x100001, 2, 5


class Operation(IntEnum):
    STOP = 0x00
    CONV = 0x02
    DEPTHWISE = 0x03
    POOL = 0x05
    ELEMENTWISE = 0x06
    RESIZE = 0x07
    DMA_START = 0x10
    DMA_WAIT = 0x11
    KERNEL_WAIT = 0x12


def _enumerate_registers(first_code: int, names: str) -> dict[str, int]:
    return {name: code for code, name in enumerate(names.split(), first_code)}


def _enumerate_feature_map_registers(prefix: str, short_base: int, long_base: int) -> dict[str, int]:
    codes = _enumerate_registers(short_base + 10, "WIDTH0_M1 HEIGHT0_M1 HEIGHT1_M1") | {"REGION": short_base + 15}
    codes |= _enumerate_registers(long_base, "BASE0 BASE1 BASE2 BASE3 STRIDE_X STRIDE_Y STRIDE_C")
    return {f"{prefix}_{name}": code for name, code in codes.items()}


_REGISTERS = {
    **_enumerate_feature_map_registers("IFM", 0x100, 0x4000),
    **_enumerate_feature_map_registers("OFM", 0x110, 0x4010),
    **_enumerate_feature_map_registers("IFM2", 0x180, 0x4080),
    **_enumerate_registers(0x100, "IFM_PAD_TOP IFM_PAD_LEFT IFM_PAD_RIGHT IFM_PAD_BOTTOM IFM_DEPTH_M1 IFM_PRECISION"),
    **_enumerate_registers(0x107, "IFM_UPSCALE IFM_BROADCAST IFM_ZERO_POINT"),
    **_enumerate_registers(0x111, "OFM_WIDTH_M1 OFM_HEIGHT_M1 OFM_DEPTH_M1 OFM_PRECISION"),
    **_enumerate_registers(0x115, "OFM_BLK_WIDTH_M1 OFM_BLK_HEIGHT_M1 OFM_BLK_DEPTH_M1 OFM_ZERO_POINT"),
    **_enumerate_registers(0x120, "KERNEL_WIDTH_M1 KERNEL_HEIGHT_M1 KERNEL_STRIDE"),
    **_enumerate_registers(0x124, "ACC_FORMAT ACTIVATION ACTIVATION_MIN ACTIVATION_MAX WEIGHT_REGION SCALE_REGION"),
    **_enumerate_registers(0x12A, "RESIZE_X_SCALE_N_M1 RESIZE_Y_SCALE_N_M1 RESIZE_X_OFFSET RESIZE_Y_OFFSET"),
    **_enumerate_registers(0x12E, "WEIGHT_FORMAT BLOCKDEP DMA0_SRC_REGION DMA0_DST_REGION DMA0_SIZE0"),
    "DMA0_IDX_REGION": 0x134,
    "IFM2_BROADCAST": 0x180,
    "IFM2_PRECISION": 0x185,
    "IFM2_ZERO_POINT": 0x189,
    **_enumerate_registers(0x4020, "WEIGHT0_BASE WEIGHT0_LENGTH SCALE_BASE SCALE_LENGTH"),
    **_enumerate_registers(0x4024, "OFM_SCALE IFM_SCALE IFM2_SCALE OP_SCALAR"),
    **_enumerate_registers(0x4030, "DMA0_SRC DMA0_DST DMA0_LEN DMA0_SRC_STRIDE0 DMA0_SRC_STRIDE1"),
    **_enumerate_registers(0x4035, "DMA0_DST_STRIDE0 DMA0_DST_STRIDE1 DMA0_IDX DMA0_IDX_MAX"),
    **_enumerate_registers(
        0x4090, "WEIGHT1_BASE WEIGHT1_LENGTH WEIGHT2_BASE WEIGHT2_LENGTH WEIGHT3_BASE WEIGHT3_LENGTH"
    ),
    **_enumerate_registers(0x4096, "RESIZE_X RESIZE_Y"),
}
# Each operation of a chain takes these from a write of its own.
_CHAINED_REGISTERS = (
    *(name for prefix in ("IFM", "IFM2") for name in _enumerate_feature_map_registers(prefix, 0, 0)),
    *("IFM_PRECISION", "IFM_ZERO_POINT", "IFM2_PRECISION", "IFM2_ZERO_POINT", "OFM_PRECISION"),
)


class CommandWriter:
    def __init__(self) -> None:
        self._words: list[int] = []
        self._values: dict[str, int] = {}

    def write_registers(self, prefix: str = "", **values: int) -> None:
        """Set each register `prefix + name`. A value with a payload has its parameter in bits 32 and up."""
        for suffix, value in values.items():
            name = prefix + suffix
            if self._values.get(name) == value:
                continue
            self._values[name] = value
            code = _REGISTERS[name]
            if code & HAS_PAYLOAD:
                assert 0 <= value < 1 << 48, f"{name} cannot hold {value}"
                self._words += code | value >> 32 << 16, value & 0xFFFFFFFF
            else:
                assert -(1 << 15) <= value < 1 << 16, f"{name} cannot hold {value}"
                self._words.append(code | (value & 0xFFFF) << 16)

    def write_unused_register(self, name: str) -> None:
        """Define a register whose value does not matter."""
        self.write_registers("", **{name: self._values.get(name, 0)})

    def clear_chained_registers(self) -> None:
        for name in _CHAINED_REGISTERS:
            self._values.pop(name, None)

    def start_operation(self, operation: Operation, parameter: int, waits: Mapping[Operation, int]) -> None:
        """Write `waits`, each with the number of commands that may remain outstanding, and then `operation`."""
        self._words += (code | value << 16 for code, value in (*waits.items(), (operation, parameter)))

    def create_payload(self, config: U85Config) -> bytes:
        """End the stream, and return it after a driver header that aligns it to 16 bytes."""
        self.start_operation(Operation.STOP, 0xFFFF, {})
        count = len(self._words)
        check_stream_size(4 * count)
        length = _COMMAND_STREAM | count >> 16 << 8 | (count & 0xFFFF) << 16
        words = (_CONFIG, config.config_word, ID_WORD, *[_NO_OPERATION] * 3, length, *self._words)
        return b"COP1" + struct.pack(f"<{len(words)}I", *words)
