"""The register writes of each Ethos-U85 kernel."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tir_passes.hardware.accelerator import (
    LUT_SLOT_BYTES,
    BuiltinActivation,
    Op,
    Rounding,
    Shape,
    Upscale,
    WeightFormat,
)
from tir_passes.hardware.kernel_shape import FeatureMapAccess, KernelShape
from tir_passes.hardware.u85.blocks import select_micro_block
from tir_passes.hardware.u85.config import LUT_MEMORY_BYTES, MULTIPLIER_BITS, U85Config
from tir_passes.ir import records
from tir_passes.ir.records import FeatureMap, Quantization, Rescale, Scalar
from tvm_npu.codegen.u85.commands import CommandWriter, Operation

_POOLING_MODES = {Op.MAX_POOL: 0, Op.REDUCE_SUM: 2, Op.AVERAGE_POOL: 3, Op.MIN_POOL: 5, Op.ARGMAX_X: 6}
_DIVIDING_AVERAGE_MODE = 1  # Otherwise an average is a scaled sum.
_ELEMENTWISE_MODES = {
    **{op: mode for mode, op in enumerate((Op.MUL, Op.ADD, Op.SUB, Op.MIN, Op.MAX, Op.LRELU, Op.ABS, Op.CLZ))},
    **{Op.SHR: 8, Op.SHL: 9, Op.LSR: 10, Op.DIV: 11, Op.EQ: 16, Op.NE: 17, Op.GE: 18, Op.GT: 19},
    **{Op.AND: 33, Op.OR: 34, Op.XOR: 35, Op.NOT: 36, Op.AND_NOT: 42},
}
_ROUNDING_MODES = {Rounding.DOUBLE: 0, Rounding.NATURAL: 1, Rounding.TRUNCATE: 4, Rounding.FLOOR: 5}
_MICRO_BLOCK_CODES = {size: code for code, size in enumerate(((1, 1), (1, 2), (1, 4), (2, 2), (2, 4), (4, 4)))}
_LUT_FUNCTIONS = {"uint8": 1, "int8": 4, "int32": 7, "int16": 8}  # By OFM type. An int32 table has int8 indices.
_BUILTIN_FUNCTIONS = {BuiltinActivation.TANH: 10, BuiltinActivation.SIGMOID: 11}
_WEIGHT_FORMAT_BITS = {WeightFormat.FAST: 1, WeightFormat.SPARSE: 1 << 4}
_NO_CLAMP = 1 << 12
_GLOBAL_SCALE = 1 << 8
_CHAINED_STORAGE, _NO_STORAGE = 2 << 14, 3 << 14
_SCALAR_BROADCAST = 8
_WEIGHTS_IN_IFM2_MODE = 1
_BILINEAR_RESIZE_MODE, _NEAREST_RESIZE_MODE = 0, 2
_RESIZE_FRACTION_BITS = 16  # A resize's output scale drops these.
_SYMMETRIC_ROUNDING_MODE = 3  # Half away from zero.
_DOUBLING = records.Resampling(4, 2, -1)  # Output x takes the input nearest to (2x - 1) / 4.
_HCW_ORDER = 2 << 11
_Windowed = records.Convolution | records.Pooling
_ADD_LEFT_SHIFTS = {1: 20, 2: 15}  # By element size. TFLite shifts by this before it scales an operand.


class _ChainingBuffer(NamedTuple):
    buffer_index: int
    quantization: Quantization


type _Operand = FeatureMap | Scalar | _ChainingBuffer


class ChainMember(NamedTuple):
    """One operation of a kernel. Its record's IFM or OFM stands for a chaining buffer if that is given."""

    record: records.Compute
    ifm_buffer: int | None
    ofm_buffer: int | None


def get_operands(record: records.Compute) -> list[FeatureMap]:
    """Return the feature maps in memory that the kernel reads, other than its IFM."""
    operands = (getattr(record, "ifm2", None), *(member.operand for member in record.chain))
    return [operand for operand in operands if isinstance(operand, FeatureMap)]


def expand_chain(record: records.Compute) -> list[ChainMember]:
    if not record.chain:
        return [ChainMember(record, None, None)]
    ofms = [*(record.ofm._replace(quantization=member.produced) for member in record.chain), record.ofm]
    members = [ChainMember(record._replace(ofm=ofms[0]), None, 0)]
    for index, member in enumerate(record.chain):
        ifm = record.ofm._replace(quantization=member.produced._replace(zero_point=member.zero_point))
        fields = member.activation, record.block, member.operand, member.reversed, member.rescale, member.operands
        ofm_buffer = index + 1 if index + 1 < len(record.chain) else None
        members.append(ChainMember(records.Elementwise(member.op, ifm, ofms[index + 1], *fields), index, ofm_buffer))
    return members


def get_lut_range(record: records.Compute) -> range | None:
    """Return the bytes of LUT memory that the operation reads."""
    if record.activation.lut_slot is None:
        return None
    element_bytes, start = record.ofm.quantization.element_bytes, record.activation.lut_slot * LUT_SLOT_BYTES
    return range(start, start + (LUT_MEMORY_BYTES if element_bytes == 2 else LUT_SLOT_BYTES * element_bytes))


class KernelWriter:
    def __init__(self, config: U85Config, writer: CommandWriter) -> None:
        self._config, self._writer, self._write = config, writer, writer.write_registers

    def write_kernel(self, record: records.Compute, waits: Mapping[Operation, int], block_dependency: int) -> None:
        shape = _get_kernel_shape(record)
        micro_block = _select_micro_block(self._config, shape)
        self._write("OFM_BLK_", HEIGHT_M1=shape.block.h - 1, WIDTH_M1=shape.block.w - 1, DEPTH_M1=shape.block.c - 1)
        self._write(
            ACC_FORMAT=shape.has_wide_accumulator | _MICRO_BLOCK_CODES[micro_block[:2]] << 8,
            IFM_UPSCALE=0,
            BLOCKDEP=block_dependency,
        )
        for index, member in enumerate(expand_chain(record)):
            if record.chain:
                self._writer.clear_chained_registers()
            self._write_ofm(member)
            self._write_activation(member.record)
            self._writer.start_operation(*self._write_inputs(member), {} if index else waits)
        if record.chain:
            self._writer.clear_chained_registers()

    def _write_inputs(self, member: ChainMember) -> tuple[Operation, int]:
        """Write the registers that depend on the kind of operation, and return its command and mode."""
        record = member.record
        if isinstance(record, records.Elementwise):
            self._write_elementwise(record, member.ifm_buffer)
            return Operation.ELEMENTWISE, _ELEMENTWISE_MODES[record.op]
        padding = record.padding if isinstance(record, _Windowed) else records.Padding(0, 0, 0, 0)
        self._write("IFM_PAD_", **{side.upper(): size for side, size in padding._asdict().items()})
        self._write(IFM_DEPTH_M1=record.ifm.depth - 1)
        if isinstance(record, records.Pooling) and record.kernel.upscale:
            record = records.Resize(*record[:5], False, _DOUBLING, _DOUBLING)
        if isinstance(record, records.Resize):
            self._write_resize(record)
            return Operation.RESIZE, _BILINEAR_RESIZE_MODE if record.is_bilinear else _NEAREST_RESIZE_MODE
        self._write_input("IFM", record.ifm)
        if isinstance(record, records.MatrixProduct):
            self._write_window(records.Kernel(1, 1, 1, 1, 1, 1, Upscale.NONE), is_part_kernel_first=False)
            self._write_input("IFM2", record.ifm2)
            self._write(OFM_SCALE=_encode_scale(record.rescale, record.activation.rounding), WEIGHT_FORMAT=0)
            return Operation.CONV, _WEIGHTS_IN_IFM2_MODE
        if isinstance(record, records.Convolution):
            self._write_window(record.kernel, record.is_part_kernel_first)
            self._write_weights(record)
            return Operation.CONV if record.op == Op.CONV else Operation.DEPTHWISE, 0
        self._write_window(record.kernel, is_part_kernel_first=False)
        # The dividing average equals TFLite's only with natural rounding.
        divides = record.op == Op.AVERAGE_POOL and record.rescale is None
        rounding = Rounding.NATURAL if divides else record.activation.rounding
        self._write(OFM_SCALE=_encode_scale(record.rescale or Rescale(1, 0), rounding))
        return Operation.POOL, _DIVIDING_AVERAGE_MODE if divides else _POOLING_MODES[record.op]

    def _write_window(self, kernel: records.Kernel, is_part_kernel_first: bool) -> None:
        (y_high, y_low), (x_high, x_low) = divmod(kernel.stride_y - 1, 2), divmod(kernel.stride_x - 1, 2)
        dilation = kernel.dilation_x - 1 << 3 | kernel.dilation_y - 1 << 4
        self._write(
            "KERNEL_",
            HEIGHT_M1=kernel.extent[0] - 1,
            WIDTH_M1=kernel.extent[1] - 1,
            STRIDE=x_low | y_low << 1 | is_part_kernel_first << 2 | dilation | x_high << 6 | y_high << 9,
        )

    def _write_weights(self, record: records.Convolution) -> None:
        [scales] = record.scales
        self._write(
            OFM_SCALE=_encode_scale(Rescale(1, 0), record.activation.rounding),  # Only its rounding mode applies.
            WEIGHT_FORMAT=sum(_WEIGHT_FORMAT_BITS[flag] for flag in WeightFormat(record.weight_format)),
            WEIGHT_REGION=record.weights[0].start.region,
        )
        for index, (start, length) in enumerate(record.weights):
            self._write(f"WEIGHT{index}_", BASE=start.offset, LENGTH=length)
        for index in range(len(record.weights), self._config.decoder_count):
            self._write(f"WEIGHT{index}_", LENGTH=0)
        self._write("SCALE_", REGION=scales.start.region, BASE=scales.start.offset, LENGTH=scales.length)

    def _write_resize(self, record: records.Resize) -> None:
        ifm = record.ifm
        assert ifm.quantization.zero_point == record.ofm.quantization.zero_point == 0, "a resize has no zero points"
        self._write_input("IFM", ifm)
        divisor = record.rows.unit * record.columns.unit if record.is_bilinear else 1
        assert divisor.bit_count() == 1, f"a bilinear resize cannot divide by {divisor}"
        shift = _RESIZE_FRACTION_BITS + divisor.bit_length() - 1
        self._write(IFM2_ZERO_POINT=0, OFM_SCALE=(shift | _SYMMETRIC_ROUNDING_MODE << 13) << 32 | 1)
        self._write("KERNEL_", HEIGHT_M1=ifm.height - 1, WIDTH_M1=ifm.width - 1)
        axes = ("X", record.columns, record.block.width), ("Y", record.rows, record.block.height)
        for axis, (unit, step, offset), block_size in axes:
            block_step = step * (block_size - 1)
            self._write(f"RESIZE_{axis}_", SCALE_N_M1=unit - 1, OFFSET=offset)
            steps = block_step // unit << 36 | step // unit << 32 | block_step % unit << 16 | step % unit
            self._write("RESIZE_", **{axis: steps})

    def _write_elementwise(self, record: records.Elementwise, ifm_buffer: int | None) -> None:
        ifm = record.ifm if ifm_buffer is None else _ChainingBuffer(ifm_buffer, record.ifm.quantization)
        operands: list[_Operand | None] = [record.ifm2, ifm] if record.reversed else [ifm, record.ifm2]
        for name, operand, scale in zip(("IFM", "IFM2"), operands, _encode_operand_scales(record), strict=True):
            self._write(f"{name}_", BROADCAST=_encode_broadcast(operand, record.ofm))
            if operand is not None:
                self._write_input(name, operand)
            if operand is not None or record.op == Op.LRELU:
                self._write(f"{name}_", SCALE=scale)
        if isinstance(operands[0], FeatureMap) and ifm_buffer is None:
            self._write(IFM_DEPTH_M1=operands[0].depth - 1)
        rescale = Rescale(1, 0) if record.op == Op.LRELU else record.rescale
        self._write(OFM_SCALE=_encode_scale(rescale, record.activation.rounding))

    def _write_input(self, name: str, operand: _Operand) -> None:
        precision = _encode_type(operand.quantization, size_position=2)
        if isinstance(operand, Scalar):
            self._write(OP_SCALAR=operand.value & 0xFFFFFFFF)
            precision |= _NO_STORAGE
        elif isinstance(operand, _ChainingBuffer):
            self._write(f"{name}_", REGION=operand.buffer_index)
            precision |= _CHAINED_STORAGE
        else:
            self._write_addresses(name, operand)
            precision |= operand.is_nhcwb16 << 6
        self._write(f"{name}_", PRECISION=precision, ZERO_POINT=operand.quantization.zero_point)

    def _write_ofm(self, member: ChainMember) -> None:
        record, ofm = member.record, member.record.ofm
        precision = _encode_type(ofm.quantization, size_position=1)
        precision |= 0 if isinstance(record, records.Convolution) else _GLOBAL_SCALE
        if member.ofm_buffer is None:
            reversal, stored = _get_reversal(ofm)
            if ofm.is_transposed:  # The tiles and strides describe the OFM as stored.
                stored = ofm._replace(width=ofm.depth, depth=ofm.width, stride_x=ofm.stride_c, stride_c=ofm.stride_x)
                precision |= _HCW_ORDER
            self._write_addresses("OFM", stored)
            precision |= ofm.is_nhcwb16 << 6 | reversal << 9
        else:
            self._write(OFM_REGION=member.ofm_buffer)
            precision |= _CHAINED_STORAGE
        self._write("OFM_", HEIGHT_M1=ofm.height - 1, WIDTH_M1=ofm.width - 1, DEPTH_M1=ofm.depth - 1)
        self._write("OFM_", PRECISION=precision, ZERO_POINT=ofm.quantization.zero_point)

    def _write_addresses(self, name: str, feature_map: FeatureMap) -> None:
        top_height = feature_map.wrap_row or feature_map.height
        self._write(
            f"{name}_",
            REGION=feature_map.start.region,
            BASE0=feature_map.start.offset,
            BASE1=0,
            BASE3=0,
            HEIGHT0_M1=top_height - 1,
            HEIGHT1_M1=top_height - 1,
            WIDTH0_M1=feature_map.width - 1,
            STRIDE_Y=feature_map.stride_y,
            STRIDE_X=feature_map.stride_x,
            STRIDE_C=feature_map.stride_c,
        )
        if feature_map.wrap_address:
            self._write(f"{name}_", BASE2=feature_map.wrap_address.offset)
        else:
            self._writer.write_unused_register(f"{name}_BASE2")

    def _write_activation(self, record: records.Compute) -> None:
        """Only the clamp saturates, so every 8-bit and 16-bit result has one."""
        activation, dtype, function = record.activation, record.ofm.quantization.dtype, 0
        if lut := get_lut_range(record):
            builtin = activation.builtin_activation
            function = _BUILTIN_FUNCTIONS[BuiltinActivation(builtin)] if builtin else _LUT_FUNCTIONS[dtype]
            function |= lut.start // len(lut) << 5
        low, high = activation.minimum, activation.maximum
        if dtype == "int32" and not lut:
            function, low = _NO_CLAMP, None
        if low is None or high is None:
            low, high = _get_clamp_range(dtype)
        self._write(ACTIVATION=function, ACTIVATION_MIN=low, ACTIVATION_MAX=high)


_select_micro_block = functools.lru_cache(maxsize=4096)(select_micro_block)


def _get_kernel_shape(record: records.Compute) -> KernelShape:
    """Return the fields on which the choice of a micro-block depends."""
    ifm, ofm = (
        FeatureMapAccess(0, Shape(*feature_map.shape), feature_map.quantization.element_bytes, False, 0)
        for feature_map in (record.ifm, record.ofm)
    )
    shape = KernelShape(Op(record.op), ifm, None, ofm, Shape(*record.block))
    if isinstance(record, records.Elementwise):
        return shape
    if isinstance(record, records.MatrixProduct):
        return shape._replace(has_wide_accumulator=bool(record.has_wide_accumulator))
    if isinstance(record, records.Resize):
        return shape._replace(resize_scale=record.columns[:2])
    kernel = record.kernel
    shape = shape._replace(
        window=kernel.extent,
        stride=(kernel.stride_y, kernel.stride_x),
        dilation=(kernel.dilation_y, kernel.dilation_x),
        upscale=Upscale(kernel.upscale),
    )
    if isinstance(record, records.Pooling):
        return shape
    return shape._replace(
        is_part_kernel_first=bool(record.is_part_kernel_first), has_wide_accumulator=bool(record.has_wide_accumulator)
    )


@functools.cache
def _get_clamp_range(dtype: str) -> tuple[int, int]:
    """Return the part of the range of `dtype` that the 16-bit registers hold."""
    limits = np.iinfo(dtype)
    return max(limits.min, -(1 << 15)), min(limits.max, (1 << 16) - 1)


def _get_reversal(ofm: FeatureMap) -> tuple[int, FeatureMap]:
    """Return the reversal mode that replaces a negative stride, and the OFM as stored."""
    if min(ofm.stride_y, ofm.stride_x) >= 0:
        return 0, ofm
    assert max(ofm.stride_y, ofm.stride_x) >= 0, "a kernel reverses only one axis"
    mode, span = (1, (ofm.height - 1) * ofm.stride_y) if ofm.stride_y < 0 else (2, (ofm.width - 1) * ofm.stride_x)
    # Only an OFM with ascending rows can wrap.
    wrap_address = ofm.wrap_address and ofm.wrap_address._replace(offset=ofm.wrap_address.offset + span)
    start = ofm.start._replace(offset=ofm.start.offset + span)
    return mode, ofm._replace(
        start=start, wrap_address=wrap_address, stride_y=abs(ofm.stride_y), stride_x=abs(ofm.stride_x)
    )


def _encode_type(quantization: Quantization, size_position: int) -> int:
    return quantization.dtype.startswith("int") | quantization.element_bytes.bit_length() - 1 << size_position


def _encode_broadcast(operand: _Operand | None, ofm: FeatureMap) -> int:
    if not isinstance(operand, FeatureMap):
        return _SCALAR_BROADCAST if isinstance(operand, Scalar) else 0
    return sum((operand.shape[axis] < ofm.shape[axis]) << axis for axis in range(3))


def _encode_scale(scale: Rescale, rounding: int = Rounding.DOUBLE, left_shift: int = 0) -> int:
    """Return a scale register's value. Double rounding acts as if the operand had been shifted by `left_shift`."""
    multiplier, shift = scale
    assert 0 <= multiplier < 1 << MULTIPLIER_BITS and 0 <= shift < 64, f"a scale register cannot hold {scale}"
    return (shift | left_shift << 6 | _ROUNDING_MODES[Rounding(rounding)] << 13) << 32 | multiplier


def _encode_operand_scales(record: records.Elementwise) -> tuple[int, int]:
    """Return IFM_SCALE and IFM2_SCALE."""
    a, b, rescaled = record.operands
    if record.op == Op.LRELU:  # IFM2_SCALE is the slope of negative values.
        return _encode_scale(Rescale(1, 0), record.activation.rounding), _encode_scale(
            record.rescale, record.activation.rounding
        )
    if not rescaled:
        return _encode_scale(Rescale(a.multiplier, 0)), _encode_scale(Rescale(b, 0))
    left_shift = _ADD_LEFT_SHIFTS[record.ifm.quantization.element_bytes]
    scaled, shifted = _encode_scale(a, left_shift=left_shift), _encode_scale(Rescale(1 << left_shift - 1, 0))
    return (scaled, shifted) if rescaled == 1 else (shifted, scaled)
