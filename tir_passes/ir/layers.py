"""The planner's IR: NPU layers in the hardware's integer arithmetic, and the CPU layers between them."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from tir_passes.hardware.accelerator import ELEMENTWISE, BuiltinActivation, Op, Rounding, Upscale, WeightFormat
from tir_passes.ir.views import Array, Buffer, View


class Scale(NamedTuple):
    """`value * multiplier >> shift`, with an unsigned multiplier of `Limits.multiplier_bits` and a shift of 0 to 63."""

    multiplier: int = 1
    shift: int = 0


class OperandScales(NamedTuple):
    """How ADD and SUB scale their operands A and B, which are `ifm` and `ifm2` unless `Layer.reversed`.

    With `rescaled` 0, A and B are multiplied by the 16-bit `a.multiplier` and `b`. With 1 (for A) or 2 (for B) that
    operand is scaled by `a`, and the other shifted left by 19 (8-bit) or 14 (16-bit); that is a third slower.
    """

    a: Scale = Scale()
    b: int = 1
    rescaled: int = 0


class Resampling(NamedTuple):
    """One axis of a resize: output `i` is at the input position `(i * step + offset) / unit`, clamped to the input."""

    unit: int
    step: int
    offset: int

    def crop_axis(self, first_output: int, first_input: int) -> Resampling:
        """Return the same positions, relative to `first_output` and `first_input`."""
        return self._replace(offset=self.offset + first_output * self.step - first_input * self.unit)


class Window(NamedTuple):
    """A sliding window. All pairs are (y, x). Positions beyond the end of the input are padding."""

    size: tuple[int, int] = (1, 1)  # in taps
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    pad_before: tuple[int, int] = (0, 0)  # after upscaling
    upscale: Upscale = Upscale.NONE
    resampling: tuple[Resampling, Resampling] | None = None  # Of RESIZE, which is bilinear if `size` is (2, 2).

    @property
    def extent(self) -> tuple[int, int]:
        return (self.size[0] - 1) * self.dilation[0] + 1, (self.size[1] - 1) * self.dilation[1] + 1


@dataclass(frozen=True, eq=False)
class Weights:
    values: Array  # OHWI int16 within +-255, zero point removed; I is 1 for a depthwise layer
    bias: Array  # One per output channel, like multiplier and shift. Fits in 40 bits.
    multiplier: Array
    shift: Array

    @functools.cached_property
    def multiplier_bits(self) -> int:
        """The width of the largest multiplier."""
        return int(self.multiplier.max(initial=0)).bit_length()

    def select_channels(self, channels: slice | Array) -> Weights:
        return Weights(self.values[channels], self.bias[channels], self.multiplier[channels], self.shift[channels])


class ChainedOp(NamedTuple):
    """An elementwise operation on the result of the operation before it, which is not stored in memory.

    The first three fields describe that result. The others are as in `Layer`, with the result as its IFM.
    """

    dtype: str
    produced_zero_point: int  # Added by the operation before.
    ifm_zero_point: int
    op: Op
    reads_ifm2: bool  # Whether the other operand is `Layer.ifm2`,
    scalar: int | None  # or this.
    ifm2_zero_point: int
    reversed: bool
    scale: Scale
    operand_scales: OperandScales
    rounding: Rounding
    clamp: tuple[int, int] | None
    applies_lut: bool  # If so, `Layer.lut` applies here and not to the layer's own operation.
    source: str = ""


@dataclass(frozen=True, eq=False)
class Layer:
    """One NPU operation on (height, width, channels) views whose channels are contiguous.

    Only a transposing copy has an OFM with contiguous columns instead. MATMUL has one row, and its `ifm2` is the
    matrix, of shape (1, OFM depth, IFM depth). GATHER has one row and no output stage. Its `ifm` holds contiguous
    int32 indices, of shape (1, OFM width, 1), which must be valid columns of the table `ifm2`.

    The planner splits oversized extents, except for an input depth that is reduced. The NPU subtracts the input zero
    points, applies `op`, adds the bias, scales, adds `ofm_zero_point`, clamps and applies `lut`, in that order.
    """

    source: str  # The name of the model operator that this layer implements.
    op: Op
    ifm: View
    ofm: View
    ifm2: View | int | None = None  # extents of 1 broadcast; an int is a scalar in `ifm`'s type
    reversed: bool = False  # compute `ifm2 op ifm`
    ifm_zero_point: int = 0
    ifm2_zero_point: int = 0
    ofm_zero_point: int = 0
    window: Window = Window()
    weights: Weights | None = None
    scale: Scale | None = (
        Scale()
    )  # Unused with weights. With None, an average pool divides by its count of non-padding elements.
    operand_scales: OperandScales = OperandScales()
    rounding: Rounding = Rounding.DOUBLE
    clamp: tuple[int, int] | None = None
    # Entries by ascending index: 256 8-bit values; 256 int32 values, indexed as int8, for a 32-bit output; or int16
    # (base, slope) pairs of shape (512, 2) for an int16 output.
    lut: Array | None = None
    builtin_activation: BuiltinActivation | None = None  # Replaces the zero point and clamp. Only some NPUs need a LUT.
    weight_format: WeightFormat = WeightFormat.STANDARD
    forces_part_kernel_first: bool = False  # Otherwise the architecture chooses the traversal of the weights.
    chain: tuple[ChainedOp, ...] = ()  # If not empty, `ofm` and `ofm_zero_point` are those of the last member.

    @property
    def is_pointwise(self) -> bool:
        """Whether each output element depends only on the input elements at its own index."""
        return self.op in ELEMENTWISE or (self.op in (Op.MAX_POOL, Op.AVERAGE_POOL) and self.window == Window())

    @property
    def ofm_order(self) -> tuple[int, int, int]:
        """The OFM's axes as stored, outermost first."""
        return (0, 2, 1) if self.ofm.shape[2] > 1 and self.ofm.strides[2] != 1 else (0, 1, 2)

    @property
    def resize_scale(self) -> tuple[int, int]:
        """A resize writes this many columns for that many that it reads."""
        return self.window.resampling[1][:2] if self.window.resampling else (1, 1)

    @property
    def has_fixed_axes(self) -> bool:
        """Whether the layer's height and width cannot be exchanged or merged."""
        return self.op in (Op.MATMUL, Op.RESIZE, Op.ARGMAX_X, Op.GATHER) or self.ofm_order != (0, 1, 2)

    @property
    def nhwc_views(self) -> tuple[View, ...]:
        """The operands that cannot be in NHCWB16."""
        return (*self.inputs, self.ofm) if self.op == Op.GATHER else (self.ifm,) if self.op == Op.REDUCE_SUM else ()

    @property
    def inputs(self) -> tuple[View, ...]:
        return (self.ifm, self.ifm2) if isinstance(self.ifm2, View) else (self.ifm,)

    @property
    def outputs(self) -> tuple[View, ...]:
        return (self.ofm,)


@dataclass(frozen=True, eq=False)
class CpuLayer:
    """A CPU operation between NPU regions, on dense views. Its scratch buffer is an additional output."""

    source: str
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    alignment: int = field(default=1, kw_only=True)  # Each view starts at a multiple of this many bytes in its buffer.


@dataclass(frozen=True)
class Network:
    """Layers in execution order. Only state buffers have an element written after it was read."""

    layers: tuple[Layer | CpuLayer, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    states: tuple[Buffer, ...] = ()
    aliases: tuple[
        tuple[Buffer, Buffer], ...
    ] = ()  # (output, input) pairs where the output is computed in the input's buffer.
    external_inputs: tuple[Buffer, ...] = ()  # Those of `inputs` that are read-only, one in each of INPUT_REGIONS.

    @property
    def arena_inputs(self) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in self.inputs if buffer not in self.external_inputs)
