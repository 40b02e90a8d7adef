"""Model size limits, far above a microcontroller's needs. Each is checked before the work it bounds."""

import math
from collections.abc import Sequence

from tir_passes.support.errors import Refusal

MAX_FILE_BYTES = 512 << 20
MAX_TENSOR_ELEMENTS = 1 << 27
MAX_RANK = 8
MAX_OPERATORS = 20_000
MAX_TENSORS = 5 * MAX_OPERATORS
MAX_FOLDED_BYTES = MAX_FILE_BYTES  # Total size of the results of constant folding.
MAX_WINDOW_PARAMETER = 1 << 16  # Applies to strides, dilations and padding.
MAX_RESIZED_EXTENT = 1 << 16  # Output rows or columns of a resize.
MAX_TIME_STEPS = 1000  # Recurrent layers are unrolled over their time steps.
MAX_LAYERS = 2 * MAX_OPERATORS
MAX_LSTM_STEPS = MAX_LAYERS // 17  # Of all integer LSTMs together. A time step takes at least 17 NPU layers.
MAX_ROWS = 1 << 22  # Total over all layers; the planner tracks each row.
MAX_BUFFER_BYTES = 1 << 30  # This total keeps every region within 32-bit addresses.
MAX_SCALE = 2.0**64  # Products and ratios of larger scales overflow float32.


def check_count(quantity: str, count: int, limit: int) -> None:
    if count > limit:
        raise Refusal(f"The model has {count:,} {quantity}; the limit is {limit:,}. Split it, or use a smaller model.")


def check_layer_count(source: str, count: int) -> None:
    if count > MAX_LAYERS:
        raise Refusal(
            f"{source!r} takes the model past the limit of {MAX_LAYERS:,} NPU layers. Each time step, each item of a "
            "batch, and each step of a large stride, dilation or transposition needs a separate layer: reduce those, "
            "or split the model."
        )


def check_shape(name: str, shape: Sequence[int]) -> None:
    if len(shape) > MAX_RANK:
        raise Refusal(f"Tensor {name!r} has {len(shape)} dimensions; the limit is {MAX_RANK}. Merge some of them.")
    if any(size < 0 for size in shape):
        raise Refusal(f"Tensor {name!r} has the shape {list(shape)}. Export the model with fixed sizes.")
    if math.prod(max(size, 1) for size in shape) > MAX_TENSOR_ELEMENTS:
        raise Refusal(
            f"Tensor {name!r} has the shape {list(shape)}; the limit is {MAX_TENSOR_ELEMENTS:,} elements. "
            "Export the model for a smaller input."
        )


def check_zero_point(name: str, zero_point: int, limits: tuple[int, int]) -> None:
    if not limits[0] <= zero_point <= limits[1]:
        raise Refusal(
            f"Tensor {name!r} has the zero point {zero_point}, outside its type's range {list(limits)}. "
            "Quantize it again."
        )


def check_scale(name: str, scale: float) -> None:
    if not 0 <= scale <= MAX_SCALE:
        raise Refusal(
            f"Tensor {name!r} has the scale {scale:.3g}; integer arithmetic overflows outside 0 to {MAX_SCALE:.2g}. "
            "Calibration probably observed an infinite or huge value, such as padding or an attention mask of -inf: "
            "use a small finite value there, and quantize again."
        )


def check_softmax_scale(name: str, scale: float) -> None:
    """Refuse the input of a softmax whose calibrated range includes the fill value of an attention mask."""
    if scale > MAX_SCALE:
        raise Refusal(
            f"The softmax input {name!r} has the scale {scale:.3g}, because its attention mask fills in a value near "
            "the float32 minimum, and calibration included that value. Every unmasked score rounds to 0.\n"
            "Mask with a small finite value, and quantize again. In Keras, leave out `attention_mask` and "
            "`use_causal_mask`, and compute keras.ops.softmax(keras.ops.where(mask, scores, -20.0)). In PyTorch, "
            "pass a float `attn_mask` of 0 and -20 instead of `is_causal` or a boolean mask."
        )
