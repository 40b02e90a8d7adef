"""The operations, regions and constants that all Ethos-U accelerators share."""

from enum import IntEnum, IntFlag, StrEnum
from typing import NamedTuple


class Shape(NamedTuple):
    h: int
    w: int
    c: int


class Region(IntEnum):
    """The index of the driver's base address that an offset is relative to."""

    SHRAM = -1  # The NPU's internal memory, which holds the LUTs.
    CONSTANTS = 0
    ARENA = 1
    CACHE = 2  # SRAM, when the arena is in DRAM.
    STATE = 3
    RESIDENT = 4  # Weights that stay in SRAM between inferences.
    INPUT0 = 5  # The caller's own input buffers. A driver takes at most eight base addresses.
    INPUT1 = 6
    INPUT2 = 7


INPUT_REGIONS = (Region.INPUT0, Region.INPUT1, Region.INPUT2)


class Op(StrEnum):
    """The operation of a kernel."""

    CONV = "conv"
    DEPTHWISE = "depthwise"
    MAX_POOL = "max_pool"
    AVERAGE_POOL = "average_pool"
    REDUCE_SUM = "reduce_sum"
    MUL = "mul"
    ADD = "add"
    SUB = "sub"
    MIN = "min"
    MAX = "max"
    LRELU = "lrelu"
    ABS = "abs"
    CLZ = "clz"
    SHR = "shr"
    SHL = "shl"
    # Only an architecture that lists them in `Limits.operations` has the following.
    MATMUL = "matmul"  # A 1x1 convolution whose weights are IFM2, of shape (1, OFM depth, IFM depth).
    MIN_POOL = "min_pool"
    ARGMAX_X = "argmax_x"
    ARGMAX_Y = "argmax_y"
    COPY_ACCUMULATORS = "copy_accumulators"  # Passes 32-bit or 64-bit values through the output stage.
    RESIZE = "resize"
    GATHER = "gather"  # An indexed DMA transfer: OFM column x is the column of IFM2 whose number is IFM column x.
    LSR = "lsr"
    DIV = "div"
    EQ = "eq"
    NE = "ne"
    GE = "ge"
    GT = "gt"
    AND = "and"
    OR = "or"
    XOR = "xor"
    NOT = "not"
    AND_NOT = "and_not"


WEIGHTED = frozenset({Op.CONV, Op.DEPTHWISE})
POOLING = frozenset(
    {Op.MAX_POOL, Op.AVERAGE_POOL, Op.REDUCE_SUM, Op.MIN_POOL, Op.ARGMAX_X, Op.ARGMAX_Y, Op.COPY_ACCUMULATORS}
)
ELEMENTWISE = frozenset(Op) - WEIGHTED - POOLING - {Op.MATMUL, Op.RESIZE, Op.GATHER}
UNARY = frozenset({Op.LRELU, Op.ABS, Op.CLZ, Op.NOT})
REDUCES_DEPTH = frozenset({Op.CONV, Op.REDUCE_SUM, Op.MATMUL, Op.GATHER})


class Rounding(IntEnum):
    """How the output stage rounds `value * multiplier >> shift`; numbered as in OFM_PRECISION."""

    DOUBLE = 0  # TFLite's two roundings
    TRUNCATE = 1
    NATURAL = 2  # half up
    FLOOR = 5  # Only for layers, and only with `Limits.can_round_down`.


class BuiltinActivation(IntEnum):
    """Built-in functions from units of 1/12288 to int16 in Q0.15, numbered as in ACTIVATION."""

    TANH = 3
    SIGMOID = 4


class Upscale(IntEnum):
    """Doubling of the input's height and width; numbered as in IFM_UPSCALE."""

    NONE = 0
    NEAREST = 1
    ZEROS = 2  # Data at even positions, real value 0 at odd positions.


class WeightFormat(IntFlag):
    """The compression of a weight stream."""

    STANDARD = 0
    FAST = 1  # Fixed-width values: larger, but quicker to decode.
    SPARSE = 2  # At most 2 of each 4 input channels are non-zero.


class OutputRates(NamedTuple):
    """Cycles that the output stage spends on one element."""

    unary32: float
    binary32: float
    mul_to_32: float
    mul: float  # Also any kernel with wide accumulators.
    add: float
    rescaled_add: float
    max_pool: float
    default: float
    lut: float


ALIGNMENT = 16  # Byte alignment of bricks, weights and DMA transfers.
BRICK_DEPTH = 16  # channels in one NHCWB16 brick
MAX_EXTENT = 65536  # Limit on each dimension of a kernel's feature maps.
MAX_KERNEL_HEIGHT = 64  # Limit on a convolution's dilated window.
MAX_OPERAND_SCALE = 32767  # In ADD and SUB; Vela's streams do not show that the 16-bit scales are unsigned.
SUB_KERNEL_SIZE = 8  # A larger window is decomposed into sub-kernels of this height and width.
HAS_PAYLOAD = 1 << 14  # The opcode bit for a second command word. The parameter then holds the value's upper bits.
LUT_SLOT_BYTES = 256
