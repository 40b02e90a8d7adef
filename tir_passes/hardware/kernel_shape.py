"""The address-independent parameters that determine a kernel's cycles. Usable as a cache key."""

from typing import NamedTuple

from tir_passes.hardware.accelerator import Op, Shape, Upscale, WeightFormat


class FeatureMapAccess(NamedTuple):
    """The region, shape and layout of one feature map of a kernel."""

    region: int
    shape: Shape
    element_bytes: int
    is_nhcwb16: bool
    stride_x: int  # bytes


class MacMode(NamedTuple):
    """How the MAC array runs a layer. The encoding of its weights and scales depends on this."""

    is_part_kernel_first: bool = False
    has_wide_accumulator: bool = False


class ChainMember(NamedTuple):
    """An elementwise operation that takes the result of the one before it without a store to memory."""

    op: Op
    ifm_element_bytes: int
    ofm_element_bytes: int
    operand: FeatureMapAccess | None  # None if the other operand is absent or a scalar.


class KernelShape(NamedTuple):
    op: Op
    ifm: FeatureMapAccess
    ifm2: FeatureMapAccess | None  # None if IFM2 is absent or a scalar.
    ofm: FeatureMapAccess
    block: Shape
    window: tuple[int, int] = (1, 1)  # Dilated extent. This and the next three fields are (y, x).
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    pad_before: tuple[int, int] = (0, 0)
    upscale: Upscale = Upscale.NONE
    is_part_kernel_first: bool = False
    has_wide_accumulator: bool = False  # Of 40 or 48 bits, rather than 32.
    rescales_operand: bool = False
    uses_lut: bool = False
    constants: tuple[tuple[int, int], ...] = ()  # (region, bytes) of each weight stream, then of each scale stream
    weight_format: WeightFormat = WeightFormat.STANDARD
    chain: tuple[ChainMember, ...] = ()  # If not empty, `ofm` is that of the last member.
    ofm_order: tuple[int, int, int] = (0, 1, 2)  # The OFM's axes as stored, outermost first.
    reversed_axis: int | None = None
    resize_scale: tuple[int, int] = (1, 1)  # A resize writes this many columns for that many that it reads.
    micro_block: Shape | None = None  # As a decoded stream sets it. With None, the architecture chooses.

    @property
    def taps(self) -> tuple[int, int]:
        """The window's height and width without dilation."""
        return (self.window[0] - 1) // self.dilation[0] + 1, (self.window[1] - 1) // self.dilation[1] + 1
