"""Decodes the registers whose meaning is the same in all NPU families."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from tir_passes.hardware.accelerator import BRICK_DEPTH, Op, Region, Shape, Upscale
from tir_passes.hardware.architecture import Architecture
from tir_passes.hardware.kernel_shape import FeatureMapAccess
from tir_passes.support.integer_math import ceil_div
from tvm_npu.simulator.commands import Dma, Kernel, StreamError, Wait
from tvm_npu.simulator.memory import FeatureMap, StridedRange

DTYPES: dict[int, np.dtype[Any]] = {  # By 2 * log2(bytes) + signed.
    code: np.dtype(name) for code, name in {0: "u1", 1: "i1", 2: "<u2", 3: "<i2", 5: "<i4"}.items()
}
ELEMENTWISE_MODES = dict(enumerate((Op.MUL, Op.ADD, Op.SUB, Op.MIN, Op.MAX, Op.LRELU, Op.ABS, Op.CLZ, Op.SHR, Op.SHL)))
_UPSCALES = {mode.value: mode for mode in Upscale}
FEATURE_MAP_FIELDS = (
    *("REGION", "PRECISION", "ZERO_POINT", "STRIDE_Y", "STRIDE_X", "STRIDE_C", "WIDTH0_M1", "HEIGHT0_M1", "HEIGHT1_M1"),
    *("BASE0", "BASE1", "BASE2", "BASE3"),
)
_FEATURE_MAP_REGISTERS = {
    name: itemgetter(*(f"{name}_{field}" for field in FEATURE_MAP_FIELDS)) for name in ("IFM", "IFM2", "OFM")
}


class Window(NamedTuple):
    """The fields of `KernelShape` from `window` to `upscale`, in the same order."""

    extent: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    pad_before: tuple[int, int] = (0, 0)
    upscale: Upscale = Upscale.NONE


class RegisterDecoder(ABC):
    """Decodes the current register state. Feature maps and ranges are cached, since stripes repeat them."""

    dtypes: Mapping[int, np.dtype[Any]]
    stride_bits: int

    def __init__(self, architecture: Architecture, registers: dict[str, int]) -> None:
        self.architecture = architecture
        self.registers = registers
        self.get_cached_range = functools.cache(StridedRange.from_axes)
        self._get_cached_feature_map = functools.cache(_create_feature_map)

    @abstractmethod
    def decode_kernel(self, name: str, parameter: int) -> Kernel | None:
        """Return None if the kernel is not the last member of its chain."""

    @abstractmethod
    def decode_dma(self) -> Dma: ...

    def decode_action(self, name: str, parameter: int) -> Kernel | Dma | Wait | None:
        """Decode the command NPU_OP_`name`. Return None if it starts no kernel, transfer or wait."""
        if name in ("STOP", "IRQ", "PMU_MASK"):
            return None
        if name.endswith("_WAIT"):
            return Wait(name == "DMA_WAIT", parameter & 0xF)
        return self.decode_dma() if name == "DMA_START" else self.decode_kernel(name, parameter)

    def decode_shape(self, prefix: str) -> Shape:
        height, width, depth = _get_shape_registers(prefix)(self.registers)
        return Shape(height + 1, width + 1, depth + 1)

    def decode_dtype(self, name: str) -> np.dtype[Any]:
        if name == "OFM":
            return lookup_field(self.dtypes, self.registers["OFM_PRECISION"] & 7, "output precision")
        precision = self.registers[f"{name}_PRECISION"]
        return lookup_field(self.dtypes, precision >> 1 & 6 | precision & 1, "input precision")

    def decode_feature_map(self, name: str, shape: Shape) -> FeatureMap:
        values = _FEATURE_MAP_REGISTERS[name](self.registers)
        return self._get_cached_feature_map(shape, self.decode_dtype(name), self.stride_bits, values)

    def decode_window(self, ofm_shape: Shape) -> tuple[Window, tuple[int, int], tuple[int, int]]:
        """Return the window, the padding after, and the height and width of the IFM."""
        registers = self.registers
        bits = registers["KERNEL_STRIDE"]
        stride = (1 + (bits >> 1 & 1) + 2 * (bits >> 9 & 7), 1 + (bits & 1) + 2 * (bits >> 6 & 7))
        dilation = (1 + (bits >> 4 & 1), 1 + (bits >> 3 & 1))
        extent = (registers["KERNEL_HEIGHT_M1"] + 1, registers["KERNEL_WIDTH_M1"] + 1)
        before = (registers["IFM_PAD_TOP"], registers["IFM_PAD_LEFT"])
        after = (registers["IFM_PAD_BOTTOM"], registers["IFM_PAD_RIGHT"])
        upscale = lookup_field(_UPSCALES, registers["IFM_UPSCALE"], "IFM_UPSCALE")
        factor = 2 if upscale else 1
        h, w = (ceil_div((ofm_shape[i] - 1) * stride[i] + extent[i] - before[i] - after[i], factor) for i in (0, 1))
        if h < 1 or w < 1:
            raise StreamError(f"reads nothing but padding: its input would be {h}x{w}")
        return Window(extent, stride, dilation, before, upscale), after, (h, w)

    def decode_streams(self, kind: str, count: int) -> tuple[StridedRange, ...]:
        """Return the non-empty ranges among the first `count` streams of `kind`, WEIGHT or SCALE."""
        registers = self.registers
        names = (f"{kind}{index or ''}" for index in range(count))
        return tuple(
            self.get_cached_range(registers[f"{kind}_REGION"], registers[f"{name}_BASE"], length)
            for name in names
            if (length := registers[f"{name}_LENGTH"])
        )

    def decode_clamp(self, dtype: np.dtype[Any]) -> tuple[int, int]:
        registers = self.registers
        return decode_16bit(registers["ACTIVATION_MIN"], dtype), decode_16bit(registers["ACTIVATION_MAX"], dtype)

    def decode_dma_region(self, name: str) -> int:
        bits = self.registers[f"{name}_REGION"]
        return Region.SHRAM if bits & 1 << 8 else bits & 0xFF


def lookup_field[T](choices: Mapping[int, T], value: int, field: str) -> T:
    if value not in choices:
        raise StreamError(f"has the undefined {field} {value}")
    return choices[value]


def to_signed(value: int, bits: int) -> int:
    sign = 1 << bits - 1
    return (value & 2 * sign - 1 ^ sign) - sign


def decode_16bit(value: int, dtype: np.dtype[Any]) -> int:
    """Decode a 16-bit register, which is signed if `dtype` is signed."""
    return to_signed(value, 16) if dtype.kind == "i" else value


def get_broadcast_shape(shape: Shape, axis_mask: int) -> Shape:
    return Shape(*(1 if axis_mask >> axis & 1 else size for axis, size in enumerate(shape)))


def to_access(feature_map: FeatureMap) -> FeatureMapAccess:
    return FeatureMapAccess(
        feature_map.region, feature_map.shape, feature_map.dtype.itemsize, feature_map.is_nhcwb16, feature_map.strides.w
    )


@functools.cache
def _get_shape_registers(prefix: str) -> itemgetter[Any]:
    return itemgetter(*(f"{prefix}_{axis}_M1" for axis in ("HEIGHT", "WIDTH", "DEPTH")))


def _create_feature_map(shape: Shape, dtype: np.dtype[Any], stride_bits: int, values: tuple[int, ...]) -> FeatureMap:
    region, precision, zero_point, stride_y, stride_x, stride_c, width, left_height, right_height, *bases = values
    is_nhcwb16 = lookup_field({0: False, 1: True}, precision >> 6 & 3, "layout")
    stride_y, stride_x, stride_c = (to_signed(stride, stride_bits) for stride in (stride_y, stride_x, stride_c))
    strides = Shape(stride_y, BRICK_DEPTH * dtype.itemsize, stride_c) if is_nhcwb16 else Shape(stride_y, stride_x, 0)
    zero_point, heights = decode_16bit(zero_point, dtype), (left_height + 1, right_height + 1)
    return FeatureMap(region, shape, dtype, zero_point, is_nhcwb16, strides, tuple(bases), width + 1, heights)
