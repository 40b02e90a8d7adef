"""Translates the serial records of a PrimFunc to Vela's API objects, then to a driver payload."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tir_passes.hardware.accelerator import UNARY, Op, Region, Rounding, Upscale
from tir_passes.hardware.architecture import Architecture
from tir_passes.ir import records
from tvm_npu.codegen.u55 import vela
from tvm_npu.codegen.u55.registers import patch_register_writes
from tvm_npu.codegen.u55.vela import api

_ROUNDING = {
    Rounding.DOUBLE: api.NpuRoundingMode.TFL,
    Rounding.TRUNCATE: api.NpuRoundingMode.TRUNCATE,
    Rounding.NATURAL: api.NpuRoundingMode.NATURAL,
}
_UPSCALE = {
    Upscale.NONE: api.NpuResamplingMode.NONE,
    Upscale.NEAREST: api.NpuResamplingMode.NEAREST,
    Upscale.ZEROS: api.NpuResamplingMode.TRANSPOSE,
}


def encode_command_stream(function: tirx.PrimFunc, architecture: Architecture) -> bytes:
    operations = records.from_tir(function)
    words = vela.generate_command_words(to_vela_objects(operations), architecture)
    return vela.create_driver_payload(patch_register_writes(words, operations), architecture)


def to_vela_objects(operations: Sequence[records.Operation]) -> list[Any]:
    """Return one `NpuOperation` per record."""
    return [
        _convert_kernel(record) if isinstance(record, records.Compute) else _convert_copy(record)
        for record in operations
    ]


def _convert_address_range(start: records.Address, length: int) -> Any:
    return api.NpuAddressRange(
        vela.SHRAM_REGION if start.region == Region.SHRAM else start.region, start.offset, length
    )


def _convert_copy(record: records.Copy | records.Gather) -> Any:
    assert isinstance(record, records.Copy), "this NPU has no indexed transfers"
    return api.NpuDmaOperation(
        _convert_address_range(record.source, record.length), _convert_address_range(record.target, record.length)
    )


def _convert_feature_map(record: records.FeatureMap | records.Scalar) -> Any:
    feature_map = api.NpuFeatureMap()
    feature_map.data_type = api.NpuDataType[record.quantization.dtype.upper()]
    feature_map.quantization = api.NpuQuantization(1.0, record.quantization.zero_point)  # Records have no real scales.
    if isinstance(record, records.FeatureMap):
        feature_map.region = record.start.region
        feature_map.shape = api.NpuShape3D(*record.shape)
        feature_map.layout = api.NpuLayout.NHCWB16 if record.is_nhcwb16 else api.NpuLayout.NHWC
        feature_map.strides = api.NpuShape3D(record.stride_y, record.stride_x, record.stride_c)
        bases = [record.start.offset, 0, record.wrap_address.offset if record.wrap_address else 0, 0]
        tile_height = record.wrap_row or record.height
        feature_map.tiles = api.NpuTileBox(tile_height, tile_height, record.width, bases)
    return feature_map


def _convert_kernel(record: records.Compute) -> Any:
    if isinstance(record, records.Elementwise):
        op = _convert_elementwise(record)
    else:
        assert isinstance(record, records.Convolution | records.Pooling), f"no {type(record).__name__} on this NPU"
        op = _convert_convolution(record) if isinstance(record, records.Convolution) else _convert_pooling(record)
        kernel = record.kernel
        op.kernel = api.NpuKernel(
            kernel.width, kernel.height, kernel.stride_x, kernel.stride_y, kernel.dilation_x, kernel.dilation_y
        )
        op.ifm_upscale = _UPSCALE[Upscale(kernel.upscale)]
        op.padding = api.NpuPadding(*record.padding)
    op.ifm, op.ofm = _convert_feature_map(record.ifm), _convert_feature_map(record.ofm)
    op.block_config = api.NpuShape3D(*record.block)
    rounding, low, high, lut_slot, _ = record.activation  # `patch_register_writes` sets the built-in activation.
    op.rounding_mode = _ROUNDING[Rounding(rounding)]
    op.activation = api.NpuActivation(api.NpuActivationOp["NONE_OR_RELU" if lut_slot is None else "TABLE_LOOKUP"])
    op.activation.lookup_table_index = lut_slot or 0
    zero_point = record.ofm.quantization.zero_point
    op.activation.min, op.activation.max = (None if limit is None else limit - zero_point for limit in (low, high))
    return op


def _convert_convolution(record: records.Convolution) -> Any:
    if record.op == Op.CONV:
        op = api.NpuConv2DOperation()
        op.block_traversal = vela.get_block_traversal(record.is_part_kernel_first)
    else:
        op = api.NpuConvDepthWiseOperation()
    op.weights = [_convert_address_range(*stream) for stream in record.weights]
    op.biases = [_convert_address_range(*stream) for stream in record.scales]
    return op


def _convert_pooling(record: records.Pooling) -> Any:
    op = api.NpuPoolingOperation(api.NpuPoolingOp[record.op.upper().removesuffix("_POOL")])
    multiplier, shift = record.rescale or (1, 0)
    op.rescale = vela.ExplicitScaling(record.rescale is None, [shift], [multiplier])
    return op


def _convert_elementwise(record: records.Elementwise) -> Any:
    op = api.NpuElementWiseOperation(api.NpuElementWiseOp[record.op.upper()])
    op.rescale = tuple(record.rescale)
    op.reversed_operands = bool(record.reversed)
    if record.op not in UNARY:
        assert record.ifm2
        op.ifm2 = _convert_feature_map(record.ifm2)
        if isinstance(record.ifm2, records.Scalar):
            op.ifm2_scalar = record.ifm2.value - record.ifm2.quantization.zero_point
    return op
