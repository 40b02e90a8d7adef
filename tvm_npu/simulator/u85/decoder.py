"""Decodes the registers of Ethos-U85."""

from typing import override

import numpy as np

from tir_passes.hardware.accelerator import ELEMENTWISE, REDUCES_DEPTH, UNARY, WEIGHTED, Op, Region, Shape, WeightFormat
from tir_passes.hardware.architecture import Architecture
from tir_passes.hardware.kernel_shape import KernelShape
from tir_passes.hardware.u85.config import CONFIGS
from tvm_npu.simulator.commands import (
    ActivationFunction,
    Dma,
    DmaIndices,
    Kernel,
    OutputStage,
    RoundingMode,
    Scale,
    StreamError,
    Wait,
)
from tvm_npu.simulator.memory import FeatureMap, StridedRange
from tvm_npu.simulator.registers import (
    DTYPES,
    ELEMENTWISE_MODES,
    RegisterDecoder,
    Window,
    decode_16bit,
    get_broadcast_shape,
    lookup_field,
    to_access,
    to_signed,
)
from tvm_npu.simulator.u85.kernel import AccumulatorSource, Chain, Operand, OperandScale, Resize, ResizeAxis, U85Kernel
from tvm_npu.simulator.u85.register_file import RegisterFile

_POOL_AVERAGE, _RESIZE_BILINEAR = 1, 0
_MODES = {
    "CONV": {0: Op.CONV, 1: Op.MATMUL},
    "DEPTHWISE": {0: Op.DEPTHWISE},
    "POOL": dict(enumerate((Op.MAX_POOL, Op.AVERAGE_POOL, Op.REDUCE_SUM, Op.AVERAGE_POOL, Op.COPY_ACCUMULATORS)))
    | {5: Op.MIN_POOL, 6: Op.ARGMAX_X, 7: Op.ARGMAX_Y},
    "ELEMENTWISE": ELEMENTWISE_MODES
    | {10: Op.LSR, 11: Op.DIV, 16: Op.EQ, 17: Op.NE, 18: Op.GE, 19: Op.GT}
    | {33: Op.AND, 34: Op.OR, 35: Op.XOR, 36: Op.NOT, 42: Op.AND_NOT},
    "RESIZE": {_RESIZE_BILINEAR: Op.RESIZE, 2: Op.RESIZE},  # Vela never uses mode 1, replicate.
}
_STORAGE_TILES, _STORAGE_CHAINED, _STORAGE_NONE = 0, 2, 3  # Vela never uses 1, which is 3x1 tiles.
_STORAGES = {storage: storage for storage in (_STORAGE_TILES, _STORAGE_CHAINED, _STORAGE_NONE)}
_BROADCAST_SCALAR = 8
_OFM_ORDERS = {0: (0, 1, 2), 1: (1, 0, 2), 2: (0, 2, 1), 3: (1, 2, 0), 6: (2, 0, 1), 7: (2, 1, 0)}
_MICRO_BLOCK_EXTENTS = dict(enumerate(((1, 1), (1, 2), (1, 4), (2, 2), (2, 4), (4, 4))))
_ACCUMULATOR_SOURCES = dict(enumerate(AccumulatorSource))
_ROUNDINGS = dict(enumerate(RoundingMode))
_OPERAND_ROUNDINGS = {0: RoundingMode.DOUBLE, 1: RoundingMode.NATURAL}
_UINT8, _INT8, _INT16, _INT32 = (DTYPES[code] for code in (0, 1, 3, 5))
_LUT_FORMATS = {  # The function, the index type and the OFM type.
    1: (ActivationFunction.LUT, _UINT8, _UINT8),
    4: (ActivationFunction.LUT, _INT8, _INT8),
    5: (ActivationFunction.LUT, _INT8, _INT16),
    7: (ActivationFunction.LUT, _INT8, _INT32),
    8: (ActivationFunction.LUT, _INT16, _INT16),
    9: (ActivationFunction.LUT, _INT16, _INT32),
    10: (ActivationFunction.TANH, _INT16, _INT16),
    11: (ActivationFunction.SIGMOID, _INT16, _INT16),
}


class U85Decoder(RegisterDecoder):
    dtypes = DTYPES | {7: np.dtype("<i8")}
    stride_bits = 40
    registers: RegisterFile

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture, RegisterFile())
        self._config = CONFIGS[architecture.name]
        self._open_chain: tuple[U85Kernel, ...] = ()
        self._previous: U85Kernel | None = None

    @override
    def decode_action(self, name: str, parameter: int) -> Kernel | Dma | Wait | None:
        if self._open_chain and name not in ("ELEMENTWISE", "DMA_WAIT"):
            raise StreamError("interrupts a chain, which only an elementwise kernel or a DMA_WAIT may continue")
        if name == "BRANCH":
            raise StreamError("is control flow, which the simulator does not support")
        action = super().decode_action(name, parameter)
        return action._replace(open_chain=self._open_chain) if isinstance(action, Wait) else action

    @override
    def decode_kernel(self, name: str, parameter: int) -> U85Kernel | None:
        kernel = self._decode_member(name, parameter)
        self._check_retained_accumulators(kernel)
        self.registers.finish_kernel(is_in_chain=kernel.is_chained or bool(kernel.producers))
        self._open_chain, self._previous = (*kernel.producers, kernel) if kernel.is_chained else (), kernel
        return None if kernel.is_chained else Chain.from_last_member(kernel) if kernel.producers else kernel

    def _decode_member(self, name: str, parameter: int) -> U85Kernel:
        op, registers = lookup_field(_MODES[name], parameter, "mode"), self.registers
        precision, accumulator_format = registers["OFM_PRECISION"], registers["ACC_FORMAT"]
        storage = self._decode_storage("OFM")
        if storage == _STORAGE_CHAINED:
            registers.discard_retained()
        if (storage == _STORAGE_NONE) != bool(accumulator_format & 1 << 6):
            raise StreamError("disables its output in only one of OFM_PRECISION and ACC_FORMAT")

        extents, order = self.decode_shape("OFM"), lookup_field(_OFM_ORDERS, precision >> 11 & 7, "stored order")
        ofm = self._decode_storable("OFM", Shape(*(extents[axis] for axis in order)))
        output = self._decode_output_stage(ofm)
        source = lookup_field(_ACCUMULATOR_SOURCES, accumulator_format >> 4 & 3, "accumulator source")
        ifm, ifm2, window, pad_after = self._decode_inputs(op, extents, source)
        weights = self.decode_streams("WEIGHT", self._config.decoder_count) if op in WEIGHTED else ()
        scales = () if output.scale else self.decode_streams("SCALE", 1)
        # The cost model needs the inputs that cause memory traffic first.
        accesses = [to_access(x) for x in (ifm, ifm2) if x and x.is_in_memory] or [to_access(ifm)]
        shape = KernelShape(
            op,
            accesses[0],
            accesses[1] if len(accesses) > 1 else None,
            to_access(ofm)._replace(shape=extents),
            self.decode_shape("OFM_BLK"),
            *window,
            is_part_kernel_first=op in REDUCES_DEPTH and bool(registers["KERNEL_STRIDE"] & 1 << 2),
            has_wide_accumulator=bool(accumulator_format & 1),
            uses_lut=output.lut is not None,
            constants=tuple((area.span.region, area.run_bytes) for area in weights + scales),
            micro_block=self._decode_micro_block(accumulator_format >> 8 & 7),
            weight_format=self._decode_weight_format(op),
            ofm_order=order,
            reversed_axis=(None, 0, 1, 2)[precision >> 9 & 3],
        )
        kernel = U85Kernel(
            *(shape, ifm, ifm2, ofm, pad_after, weights, scales, output, registers["BLOCKDEP"]),
            self._config,
            source,
            has_output=storage != _STORAGE_NONE,
            chain_buffer=registers["OFM_REGION"] if storage == _STORAGE_CHAINED else None,
            producers=self._open_chain,
            is_average=name == "POOL" and parameter == _POOL_AVERAGE,
        )
        if op in ELEMENTWISE:
            names = ("IFM",) if op in UNARY else ("IFM", "IFM2")
            kernel.operands = tuple(map(self._decode_operand, names))
            kernel.operand_scales = tuple(map(self._decode_operand_scale, ("IFM", "IFM2") if op == Op.LRELU else names))
        elif op == Op.RESIZE:
            axes = self._decode_resize_axis("Y"), self._decode_resize_axis("X")
            kernel.resize = Resize(parameter == _RESIZE_BILINEAR, axes)
            kernel.shape = shape._replace(resize_scale=(axes[1].unit, axes[1].step))
        return kernel

    @override
    def decode_dma(self) -> Dma:
        registers = self.registers
        dimensions = lookup_field({0: 1, 1: 2, 2: 3}, registers["DMA0_SRC_REGION"] >> 9 & 3, "stride mode")
        length = registers["DMA0_LEN"]
        row_count = registers["DMA0_SIZE0"] if dimensions > 1 else registers.get("DMA0_SIZE0", 1)  # Vela 5.0 omits it.
        plane_count = registers["DMA0_SIZE1"] if dimensions == 3 else 1
        if not length * row_count * plane_count:
            raise StreamError("moves no bytes")
        if dimensions == 1 and row_count != 1:
            raise StreamError(f"is a 1D transfer with DMA0_SIZE0 {row_count}, not 1")
        is_gather, is_scatter = (bool(registers[f"DMA0_{name}_REGION"] & 1 << 11) for name in ("SRC", "DST"))
        if is_gather and is_scatter:
            raise StreamError("indexes both its source and its target")

        def decode_endpoint(name: str, is_indexed: bool) -> StridedRange:
            region, address = self.decode_dma_region(name), registers[name]
            if dimensions == 1 and not (is_gather or is_scatter):
                return StridedRange.from_axes(region, address, length)
            planes = plane_count, to_signed(registers[f"{name}_STRIDE1"], 40) if dimensions == 3 else 0
            row_stride = to_signed(registers[f"{name}_STRIDE0"], 40) if dimensions > 1 or is_indexed else 0
            rows = registers["DMA0_IDX_MAX"] + 1 if is_indexed else row_count, row_stride
            return StridedRange.from_axes(region, address, length, planes, rows)

        indices = None
        if is_gather or is_scatter:
            planes = plane_count, 4 * row_count + (registers["DMA0_IDX_SKIP1"] if dimensions == 3 else 0)
            area = StridedRange.from_axes(registers["DMA0_IDX_REGION"], registers["DMA0_IDX"], 4 * row_count, planes)
            indices = DmaIndices(area, is_scatter)
        return Dma(decode_endpoint("DMA0_SRC", is_gather), decode_endpoint("DMA0_DST", is_scatter), indices)

    def _decode_storage(self, name: str) -> int:
        return lookup_field(_STORAGES, self.registers[f"{name}_PRECISION"] >> 14, f"{name} storage")

    def _decode_storable(self, name: str, shape: Shape) -> FeatureMap:
        """Decode a feature map that need not be in memory."""
        if self._decode_storage(name) == _STORAGE_TILES:
            return self.decode_feature_map(name, shape)
        dtype = self.decode_dtype(name)
        return FeatureMap.from_internal(shape, dtype, decode_16bit(self.registers[f"{name}_ZERO_POINT"], dtype))

    def _decode_stored(self, name: str, shape: Shape) -> FeatureMap:
        if self._decode_storage(name) != _STORAGE_TILES:
            raise StreamError(f"has a chained or scalar {name}, which only an elementwise kernel can have")
        return self.decode_feature_map(name, shape)

    def _decode_inputs(
        self, op: Op, extents: Shape, source: AccumulatorSource
    ) -> tuple[FeatureMap, FeatureMap | None, Window, tuple[int, int]]:
        """Return the IFM, IFM2, the window and the padding after."""
        registers = self.registers
        if registers["IFM_UPSCALE"] and (op in ELEMENTWISE or op == Op.RESIZE):
            raise StreamError("upscales its input, which only a kernel with a window can do")
        if op in ELEMENTWISE:
            ifm, ifm2 = (
                self._decode_storable(name, get_broadcast_shape(extents, self._decode_broadcast(name)))
                for name in ("IFM", "IFM" if op in UNARY else "IFM2")
            )
            return ifm, None if op in UNARY else ifm2, Window(), (0, 0)
        if op == Op.RESIZE:
            shape = Shape(registers["KERNEL_HEIGHT_M1"] + 1, registers["KERNEL_WIDTH_M1"] + 1, extents.c)
            return self._decode_stored("IFM", shape), None, Window(), (0, 0)
        window, pad_after, ifm_extents = self.decode_window(extents)
        if op == Op.COPY_ACCUMULATORS:  # Its only input is IFM2, which is recorded as the IFM.
            return self._decode_stored("IFM2", extents), None, window, pad_after
        depth = registers["IFM_DEPTH_M1"] + 1
        if op not in REDUCES_DEPTH and depth != extents.c:
            raise StreamError(f"has IFM depth {depth} and OFM depth {extents.c}, which must be equal")
        ifm = self._decode_stored("IFM", Shape(*ifm_extents, depth))
        if op == Op.MATMUL:
            return ifm, self._decode_stored("IFM2", Shape(1, extents.c, depth)), window, pad_after
        return (
            ifm,
            self._decode_stored("IFM2", extents) if source == AccumulatorSource.IFM2 else None,
            window,
            pad_after,
        )

    def _decode_broadcast(self, name: str) -> int:
        """Return the mask of the broadcast axes."""
        mask, storage = self.registers[f"{name}_BROADCAST"], self._decode_storage(name)
        if (mask == _BROADCAST_SCALAR) != (storage == _STORAGE_NONE) or mask > _BROADCAST_SCALAR:
            raise StreamError(f"has {name}_BROADCAST {mask} with storage {storage}; a scalar needs 8 and 3")
        return 7 if mask == _BROADCAST_SCALAR else mask

    def _decode_operand(self, name: str) -> Operand:
        storage = self._decode_storage(name)
        if storage == _STORAGE_NONE:
            return Operand(scalar=to_signed(self.registers["OP_SCALAR"], 32))
        return Operand(self.registers[f"{name}_REGION"] if storage == _STORAGE_CHAINED else None)

    def _decode_operand_scale(self, name: str) -> OperandScale:
        value = self.registers[f"{name}_SCALE"]
        rounding = lookup_field(_OPERAND_ROUNDINGS, value >> 45, f"{name} rounding mode")
        return OperandScale(_decode_scale(value), rounding, value >> 38 & 31)

    def _decode_resize_axis(self, name: str) -> ResizeAxis:
        registers = self.registers
        unit, steps = registers[f"RESIZE_{name}_SCALE_N_M1"] + 1, registers[f"RESIZE_{name}"]
        step = (steps >> 32 & 15) * unit + (steps & 0x7FF)
        block_step = (steps >> 36 & 0x7FF) * unit + (steps >> 16 & 0x7FF)
        return ResizeAxis(unit, step, to_signed(registers[f"RESIZE_{name}_OFFSET"], 12), block_step)

    def _decode_micro_block(self, code: int) -> Shape:
        extents = lookup_field(_MICRO_BLOCK_EXTENTS, code, "micro-block")
        for micro_block in (*self._config.micro_blocks, self._config.pooling_micro_block):
            if micro_block and micro_block[:2] == extents:
                return micro_block
        raise StreamError(f"has a {extents[0]}x{extents[1]} micro-block, which {self.architecture.name} lacks")

    def _decode_weight_format(self, op: Op) -> WeightFormat:
        bits = self.registers["WEIGHT_FORMAT"] if op in WEIGHTED or op == Op.MATMUL else 0
        standard = WeightFormat.STANDARD
        return (WeightFormat.FAST if bits & 1 else standard) | (WeightFormat.SPARSE if bits & 1 << 4 else standard)

    def _decode_output_stage(self, ofm: FeatureMap) -> OutputStage:
        registers = self.registers
        activation, scale = registers["ACTIVATION"], registers["OFM_SCALE"]
        function, index_dtype, lut = ActivationFunction.NONE, ofm.dtype, None
        if activation & 31:
            function, index_dtype, entry_dtype = lookup_field(_LUT_FORMATS, activation & 31, "LUT format")
            if entry_dtype != ofm.dtype:
                raise StreamError(f"has a LUT of {entry_dtype} and an OFM of {ofm.dtype}, which must be equal")
            size = 256 * entry_dtype.itemsize if index_dtype.itemsize == 1 else 2048
            lut = self.get_cached_range(Region.SHRAM, (activation >> 5 & 7) * size, size)
        if scale >> 38 & 31:
            raise StreamError(f"has dbl_rnd {scale >> 38 & 31} in OFM_SCALE, where Vela's streams always have 0")
        return OutputStage(
            _decode_scale(scale) if registers["OFM_PRECISION"] & 1 << 8 else None,
            lookup_field(_ROUNDINGS, scale >> 45, "rounding mode"),
            index_dtype,
            None if activation & 1 << 12 else self.decode_clamp(index_dtype),
            function,
            lut,
        )

    def _check_retained_accumulators(self, kernel: U85Kernel) -> None:
        def get_layout(shape: KernelShape) -> tuple[object, ...]:
            return shape.ofm.shape, shape.micro_block, shape.has_wide_accumulator

        previous = self._previous
        if kernel.accumulator_source == AccumulatorSource.RETAINED and (
            not previous or previous.has_output or get_layout(previous.shape) != get_layout(kernel.shape)
        ):
            raise StreamError(
                "continues from kept accumulators, but the previous kernel did not keep any with the same "
                "OFM shape, micro-block and width"
            )


def _decode_scale(value: int) -> Scale:
    if value & 1 << 31:
        raise StreamError(f"has the multiplier {value & 0xFFFFFFFF}, which exceeds 31 bits")
    return Scale(value & 0x7FFFFFFF, value >> 32 & 63)
