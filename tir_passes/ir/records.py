"""Serial records: the contract between the planner and the translator, and their form in TIR.

An NPU region is a PrimFunc with one `call_extern` for each operation. Its arguments are the record's fields, in order;
a nested record is a `call_pure_extern`, and an address is an element of one of the function's buffers.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, get_args

import numpy as np
import tvm
from tvm import tirx

from tir_passes.hardware.accelerator import Op, Region


class Address(NamedTuple):
    region: int  # A Region, or before AssignAddresses the key of a tensor's or a constant's buffer.
    offset: int


class AddressRange(NamedTuple):
    start: Address
    length: int


class Quantization(NamedTuple):
    dtype: str
    zero_point: int

    @property
    def element_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize


class FeatureMap(NamedTuple):
    """Strides are in bytes. In a rolling buffer, rows from `wrap_row` on start at `wrap_address`."""

    height: int
    width: int
    depth: int
    is_nhcwb16: bool
    stride_y: int
    stride_x: int
    stride_c: int
    quantization: Quantization
    start: Address
    wrap_row: int = 0
    wrap_address: Address | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.depth

    @property
    def addressing(self) -> tuple[bool, int, int, int]:
        return self.is_nhcwb16, self.stride_y, self.stride_x, self.stride_c

    @property
    def is_transposed(self) -> bool:
        """Whether its columns are contiguous, and not its channels."""
        return not self.is_nhcwb16 and self.stride_c != self.quantization.element_bytes


class Scalar(NamedTuple):
    value: int
    quantization: Quantization


class Kernel(NamedTuple):
    height: int
    width: int
    stride_y: int
    stride_x: int
    dilation_y: int
    dilation_x: int
    upscale: int

    @property
    def extent(self) -> tuple[int, int]:
        """The height and width with dilation."""
        return (self.height - 1) * self.dilation_y + 1, (self.width - 1) * self.dilation_x + 1


class Padding(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int


class Activation(NamedTuple):
    rounding: int
    minimum: int | None
    maximum: int | None
    lut_slot: int | None
    builtin_activation: int | None = None


class BlockConfig(NamedTuple):
    height: int
    width: int
    depth: int


class Rescale(NamedTuple):
    multiplier: int
    shift: int


class OperandRescale(NamedTuple):
    """The serial form of `layers.OperandScales`."""

    a: Rescale
    b: int
    rescaled: int


class ChainedOperation(NamedTuple):
    """The serial form of `layers.ChainedOp`."""

    op: Op
    produced: Quantization
    zero_point: int
    operand: FeatureMap | Scalar | None
    reversed: bool
    rescale: Rescale
    operands: OperandRescale
    activation: Activation


class Convolution(NamedTuple):
    op: Op
    ifm: FeatureMap
    ofm: FeatureMap
    activation: Activation
    block: BlockConfig
    kernel: Kernel
    padding: Padding
    is_part_kernel_first: bool
    weights: tuple[AddressRange, ...]  # One per core or weight decoder.
    scales: tuple[AddressRange, ...]
    has_wide_accumulator: bool = False
    weight_format: int = 0
    chain: tuple[ChainedOperation, ...] = ()


class Pooling(NamedTuple):
    op: Op
    ifm: FeatureMap
    ofm: FeatureMap
    activation: Activation
    block: BlockConfig
    kernel: Kernel
    padding: Padding
    rescale: Rescale | None
    chain: tuple[ChainedOperation, ...] = ()


class Elementwise(NamedTuple):
    op: Op
    ifm: FeatureMap
    ofm: FeatureMap
    activation: Activation
    block: BlockConfig
    ifm2: FeatureMap | Scalar | None
    reversed: bool
    rescale: Rescale
    operands: OperandRescale
    chain: tuple[ChainedOperation, ...] = ()


class MatrixProduct(NamedTuple):
    op: Op
    ifm: FeatureMap
    ofm: FeatureMap
    activation: Activation
    block: BlockConfig
    ifm2: FeatureMap
    rescale: Rescale
    has_wide_accumulator: bool
    chain: tuple[ChainedOperation, ...] = ()


class Resampling(NamedTuple):
    """The serial form of `layers.Resampling`."""

    unit: int
    step: int
    offset: int


class Resize(NamedTuple):
    op: Op
    ifm: FeatureMap
    ofm: FeatureMap
    activation: Activation
    block: BlockConfig
    is_bilinear: bool
    rows: Resampling
    columns: Resampling
    chain: tuple[ChainedOperation, ...] = ()  # Always empty.


class Copy(NamedTuple):
    source: Address
    target: Address
    length: int


class Gather(NamedTuple):
    """A transfer that copies column `indices[x]` of `table` to column x of `ofm`. All are NHWC, with one row."""

    table: FeatureMap
    indices: FeatureMap
    ofm: FeatureMap


Compute = Convolution | Pooling | Elementwise | MatrixProduct | Resize
Operation = Compute | Copy | Gather

_NESTED_RECORD_TYPES = (
    AddressRange,
    Quantization,
    FeatureMap,
    Scalar,
    Kernel,
    Padding,
    Activation,
    BlockConfig,
    Rescale,
    OperandRescale,
    ChainedOperation,
    Resampling,
)
_NAME_BY_TYPE: dict[type, str] = {kind: kind.__name__ for kind in _NESTED_RECORD_TYPES}
_NAME_BY_TYPE |= {kind: f"ethosu_{kind.__name__.lower()}" for kind in get_args(Operation)}
_TYPE_BY_NAME = {name: kind for kind, name in _NAME_BY_TYPE.items()}


def declare_buffer(name: str, byte_count: int) -> Any:
    return tirx.decl_buffer((max(1, byte_count),), "uint8", name)


def declare_region(region: Region, byte_count: int) -> Any:
    return declare_buffer(region.name.lower(), byte_count)


def get_region_buffers(function: tirx.PrimFunc) -> dict[int, Any]:
    """Return the parameters of `function`, whose addresses must be assigned, by region."""
    return {Region[buffer.name.upper()]: buffer for buffer in function.params}


def to_tir(name: str, operations: Iterable[Operation], buffers: Mapping[int, Any]) -> tirx.PrimFunc:
    """Encode `operations` as a PrimFunc whose parameters are those of `buffers` that they address."""
    parameters = {}

    # Stripes share most field values, so cache the expression of each distinct value.
    @functools.lru_cache(maxsize=None, typed=True)
    def to_expression(value: Any) -> Any:
        if isinstance(value, Address):
            buffer = parameters[value.region] = buffers[value.region]
            return buffer[to_expression(value.offset)]
        if isinstance(value, str):
            return tvm.ir.StringImm(str(value))
        if value is None or isinstance(value, tuple):
            kind = "Absent" if value is None else _NAME_BY_TYPE.get(type(value), "Each")
            return tirx.call_pure_extern("int32", to_expression(kind), *map(to_expression, value or ()))
        return tirx.IntImm("int32" if abs(value) < 1 << 31 else "int64", int(value))

    calls = [
        tirx.call_extern("int32", _NAME_BY_TYPE[type(record)], *map(to_expression, record)) for record in operations
    ]
    body = tirx.stmt_seq(*map(tirx.Evaluate, calls))
    return tirx.PrimFunc(list(parameters.values()), body).with_attr("global_symbol", name)


def from_tir(function: tirx.PrimFunc) -> list[Operation]:
    regions = {buffer: region for region, buffer in get_region_buffers(function).items()}

    @functools.cache
    def decode_node(node: Any) -> Any:
        if type(node) in (tirx.IntImm, tvm.ir.StringImm):  # TVM's classes are abstract, which slows `isinstance`.
            return node.value
        if type(node) is tvm.ir.TensorLoad:
            return Address(regions[node.source], node.indices[0].value)
        kind, *fields = map(decode_node, node.args)
        return None if kind == "Absent" else tuple(fields) if kind == "Each" else _TYPE_BY_NAME[kind](*fields)

    statements = function.body.seq if isinstance(function.body, tirx.SeqStmt) else [function.body]
    return [decode_node(statement.value) for statement in statements]
