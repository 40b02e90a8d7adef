"""Converters for the operators of TFLite-Micro's Signal library that go between samples, spectra and features."""

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu import audio_features
from relay_patterns.ops.cpu.fft import InverseRealFft, RealFft
from relay_patterns.ops.elementwise.arithmetic import Multiply
from relay_patterns.ops.elementwise.shifts import ShiftRight
from relay_patterns.ops.elementwise.unary import Requantize
from relay_patterns.ops.layout import Reshape
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.common import require_constant
from tvm_npu.frontends.tflite.operation import TfliteOp, register_converter, register_float_converter

_MAX_FILTER_BANK_INDEX = np.iinfo(np.int16).max


@register_converter("SignalWindow")
def convert_window(op: TfliteOp) -> Tensor:
    op.check_input_dtypes("int16")
    x, weights = op.inputs
    rows = op.add_node(Reshape((x.size // weights.size, weights.size)), x)
    products = op.add_node(Multiply(dtype="int32"), rows, weights)
    shifted = op.add_node(ShiftRight(), products, make_constant(np.int32(op.get_option("shift", 0, 31)), "shift"))
    return op.add_node(Reshape(x.shape), op.add_node(Requantize(dtype="int16"), shifted))


@register_converter("SignalFftAutoScale")
def convert_auto_scale(op: TfliteOp) -> list[Tensor]:
    scaled, shift = op.graph.apply_multi_output_op(audio_features.AutoScale(), *op.inputs, name=op.outputs[0].name)
    return [scaled, op.add_node(Reshape(()), shift)]


@register_converter("SignalRfft", "SignalIrfft")
@register_float_converter("SignalRfft", "SignalIrfft")
def convert_fft(op: TfliteOp) -> Tensor:
    op.check_input_dtypes("int16", "int32", "float32")
    [x] = op.inputs
    fft = (RealFft if op.code == "SignalRfft" else InverseRealFft)(op.get_option("fft_length"))
    rows = op.add_node(Reshape((x.size // x.shape[-1], x.shape[-1])), x)
    result = op.add_node(fft, rows, make_constant(fft.make_twiddles(x.dtype), "twiddles"))
    return op.add_node(Reshape((*x.shape[:-1], result.shape[1])), result)


@register_converter("SignalEnergy")
def convert_energy(op: TfliteOp) -> Tensor:
    start, end = op.get_option("start_index"), op.get_option("end_index")
    return op.add_node(audio_features.SpectrumEnergy(start, end, op.outputs[0].size), *op.inputs)


@register_converter("SignalFilterBank")
def convert_filter_bank(op: TfliteOp) -> Tensor:
    """Channel c sums frequency band c with the falling weights, and band c + 1 with the rising weights."""
    (x, *tables), channel_count = op.inputs, op.outputs[0].size
    op.get_option("num_channels", channel_count, _MAX_FILTER_BANK_INDEX)
    rising, falling, input_starts, weight_starts, widths = (
        require_constant(table, "Export the filter bank with constant tables.").astype(np.int64) for table in tables
    )
    limits.check_shape(op.outputs[0].name, (2 * 3, int(widths.clip(0).sum())))
    taps = np.concatenate(
        [
            np.stack([0 * offsets + channel, input_starts[band] + offsets, weights[weight_starts[band] + offsets]], 1)
            for channel in range(channel_count)
            for band, weights in ((channel, falling), (channel + 1, rising))
            for offsets in [np.arange(widths[band])]
        ]
    )
    taps = taps[taps[:, 2] != 0] if taps[:, 2].any() else np.zeros((1, 3), np.int64)
    if taps[:, 1].min() < 0 or taps[:, 1].max() > min(x.size - 1, _MAX_FILTER_BANK_INDEX):
        raise Refusal(
            f"It reads the frequencies {taps[:, 1].min()} to {taps[:, 1].max()} of {x.size}. "
            "Generate its tables for the length of the spectrum."
        )
    return op.add_node(
        audio_features.FilterBank(channel_count), x, make_constant(taps.astype(np.int16).ravel(), "taps")
    )


@register_converter("SignalFilterBankSquareRoot")
def convert_square_root(op: TfliteOp) -> Tensor:
    x, shift = op.inputs
    return op.add_node(audio_features.RoundedSquareRoot(), x, op.add_node(Reshape((1,)), shift))


@register_converter("SignalFilterBankSpectralSubtraction")
def convert_spectral_subtraction(op: TfliteOp) -> list[Tensor]:
    [x] = op.inputs
    operator = audio_features.SpectralSubtraction(
        signal_weights=(op.get_option("smoothing"), op.get_option("alternate_smoothing")),
        noise_weights=(op.get_option("one_minus_smoothing"), op.get_option("alternate_one_minus_smoothing")),
        min_remaining=op.get_option("min_signal_remaining"),
        weight_bits=op.get_option("spectral_subtraction_bits", 0, 63),
        noise_bits=op.get_option("smoothing_bits", 0, 31),
        clamps_noise=bool(op.get_option("clamping")),
    )
    noise = op.read_state("noise", (op.get_option("num_channels", x.size, x.size),), "uint32")
    results = op.graph.apply_multi_output_op(operator, x, noise, name=op.outputs[0].name)
    op.write_state("noise", results[1])
    return results


@register_converter("SignalPCAN")
def convert_pcan(op: TfliteOp) -> Tensor:
    return op.add_node(audio_features.Pcan(op.get_option("snr_shift", 0, 63)), *op.inputs)


@register_converter("SignalFilterBankLog")
def convert_log(op: TfliteOp) -> Tensor:
    operator = audio_features.ScaledLog(op.get_option("input_correction_bits", 0, 31), op.get_option("output_scale"))
    return op.add_node(operator, *op.inputs, make_constant(operator.make_table(), "log_table"))
