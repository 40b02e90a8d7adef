"""Decodes the registers of Ethos-U55 and U65."""

from collections import defaultdict

from tir_passes.hardware.accelerator import (
    ELEMENTWISE,
    LUT_SLOT_BYTES,
    REDUCES_DEPTH,
    UNARY,
    WEIGHTED,
    BuiltinActivation,
    Op,
    Region,
    Shape,
)
from tir_passes.hardware.architecture import Architecture
from tir_passes.hardware.kernel_shape import KernelShape
from tvm_npu.simulator.commands import ActivationFunction, Dma, OutputStage, RoundingMode, Scale, StreamError
from tvm_npu.simulator.memory import FeatureMap, StridedRange
from tvm_npu.simulator.registers import (
    DTYPES,
    ELEMENTWISE_MODES,
    RegisterDecoder,
    decode_16bit,
    get_broadcast_shape,
    lookup_field,
    to_access,
)
from tvm_npu.simulator.u55.kernel import ElementwiseOperands, ShramPartition, U55Kernel

_MODES = {
    "CONV": {0: Op.CONV},
    "DEPTHWISE": {0: Op.DEPTHWISE},
    "POOL": dict(enumerate((Op.MAX_POOL, Op.AVERAGE_POOL, Op.REDUCE_SUM))),
    "ELEMENTWISE": ELEMENTWISE_MODES,
}
_FORCED_RANGES = {2: DTYPES[0], 3: DTYPES[1], 5: DTYPES[3]}
_ROUNDINGS = dict(enumerate((RoundingMode.DOUBLE, RoundingMode.TRUNCATE, RoundingMode.NATURAL)))
_FUNCTIONS: dict[int, ActivationFunction] = {
    0: ActivationFunction.NONE,
    BuiltinActivation.TANH: ActivationFunction.TANH,
    BuiltinActivation.SIGMOID: ActivationFunction.SIGMOID,
    **dict.fromkeys(range(16, 24), ActivationFunction.LUT),
}


class U55Decoder(RegisterDecoder):
    dtypes = DTYPES
    stride_bits = 32

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture, defaultdict(int))

    def decode_kernel(self, name: str, parameter: int) -> U55Kernel:
        op, registers = lookup_field(_MODES[name], parameter, "mode"), self.registers
        ofm, block = self.decode_feature_map("OFM", self.decode_shape("OFM")), self.decode_shape("OFM_BLK")
        output = self._decode_output_stage(ofm)
        uses_lut = output.function != ActivationFunction.NONE
        ifm2, operands, pad_after, core_count = None, None, (0, 0), 1
        weights: tuple[StridedRange, ...] = ()
        scales = weights
        if op in ELEMENTWISE:
            ifm, (ifm2, operands) = self.decode_feature_map("IFM", ofm.shape), self._decode_operands(op, ofm.shape)
            accesses = to_access(ifm), to_access(ifm2) if ifm2 else None, to_access(ofm)
            shape = KernelShape(op, *accesses, block, rescales_operand=bool(operands.rescaled), uses_lut=uses_lut)
        else:
            window, pad_after, extent = self.decode_window(ofm.shape)
            depth = registers["IFM_DEPTH_M1"] + 1 if op in REDUCES_DEPTH else ofm.shape.c
            ifm, core_count = self.decode_feature_map("IFM", Shape(*extent, depth)), 1 + registers["PARALLEL_MODE"]
            if op in WEIGHTED:
                weights, scales = (self.decode_streams(kind, min(core_count, 2)) for kind in ("WEIGHT", "SCALE"))
            shape = KernelShape(
                op,
                to_access(ifm),
                None,
                to_access(ofm),
                block,
                *window,
                is_part_kernel_first=op == Op.CONV and bool(registers["KERNEL_STRIDE"] & 1 << 2),
                has_wide_accumulator=lookup_field({0: False, 1: True}, registers["ACC_FORMAT"], "ACC_FORMAT"),
                uses_lut=uses_lut,
                constants=tuple((area.span.region, area.run_bytes) for area in weights + scales),
            )
        banks = ShramPartition(registers["IFM2_IB_START"], registers["IFM_IB_END"], registers["AB_START"])
        common = shape, ifm, ifm2, ofm, pad_after, weights, scales, output, registers["BLOCKDEP"]
        return U55Kernel(*common, self.architecture, core_count, operands, banks)

    def decode_dma(self) -> Dma:
        registers = self.registers
        length = registers["DMA0_LEN"]
        dimensions = max(registers["DMA0_SRC_REGION"] >> 9 & 3, registers["DMA0_DST_REGION"] >> 9 & 3)
        rows = registers["DMA0_SIZE0"] if dimensions > 0 else 1
        planes = registers["DMA0_SIZE1"] if dimensions > 1 else 1
        if not length * rows * planes:
            raise StreamError("moves no bytes")

        def decode_endpoint(name: str) -> StridedRange:
            region, address = self.decode_dma_region(name), registers[name]
            if not registers[f"{name}_REGION"] >> 9 & 3:
                return StridedRange.from_axes(region, address, length * rows * planes)
            plane_stride, row_stride = length * rows + registers["DMA0_SKIP1"], length + registers["DMA0_SKIP0"]
            return StridedRange.from_axes(region, address, length, (planes, plane_stride), (rows, row_stride))

        return Dma(decode_endpoint("DMA0_SRC"), decode_endpoint("DMA0_DST"))

    def _decode_operands(self, op: Op, ofm_shape: Shape) -> tuple[FeatureMap | None, ElementwiseOperands]:
        """Return IFM2 and the scaling of both operands."""
        registers = self.registers
        if registers["IFM_UPSCALE"]:
            raise StreamError("upscales its input, which an elementwise kernel cannot do")
        ifm2, scalar = None, None
        broadcast = 0 if op in UNARY else registers["IFM2_BROADCAST"]
        if broadcast & 1 << 7:
            dtype = self.decode_dtype("IFM2")
            scalar = decode_16bit(registers["IFM2_SCALAR"], dtype) - decode_16bit(registers["IFM2_ZERO_POINT"], dtype)
        elif op not in UNARY:
            ifm2 = self.decode_feature_map("IFM2", get_broadcast_shape(ofm_shape, broadcast))
        scales = _decode_scale(registers["OPA_SCALE"]), _decode_scale(registers["OPB_SCALE"])
        return ifm2, ElementwiseOperands(scalar, bool(broadcast & 1 << 6), registers["IFM_PRECISION"] >> 8 & 3, *scales)

    def _decode_output_stage(self, ofm: FeatureMap) -> OutputStage:
        registers = self.registers
        precision, activation = registers["OFM_PRECISION"], registers["ACTIVATION"]
        clamp_dtype = lookup_field(_FORCED_RANGES, activation >> 12, "clip range") if activation >> 12 else ofm.dtype
        function = lookup_field(_FUNCTIONS, activation & 0xFFF, "ACTIVATION")
        lut = None
        if function == ActivationFunction.LUT:
            size = 256 * ofm.dtype.itemsize if clamp_dtype.itemsize == 1 else 2048
            address = self.architecture.lut_memory.address + (activation & 7) * LUT_SLOT_BYTES
            lut = self.get_cached_range(Region.SHRAM, address, size)
        return OutputStage(
            _decode_scale(registers["OFM_SCALE"]) if precision & 1 << 8 else None,
            lookup_field(_ROUNDINGS, precision >> 14, "rounding mode"),
            clamp_dtype,
            self.decode_clamp(clamp_dtype) if clamp_dtype.itemsize < 4 else None,
            function,
            lut,
        )


def _decode_scale(value: int) -> Scale:
    return Scale(value & 0xFFFFFFFF, value >> 32)
