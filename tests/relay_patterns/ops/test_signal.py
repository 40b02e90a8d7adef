"""TFLite-Micro's Signal operators and CIRCULAR_BUFFER, against its kernels."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from tests.deploy.firmware import assert_runs_match, generate_reference_runs, needs_tools
from tests.deploy.interpreter import Interpreter
from tests.deploy.test_tflite_substitute import compile_to_tflite
from tests.models import TfliteBuilder, assert_exact, build_model
from tests.samples import add_dense, save_model
from tir_passes.support.errors import Refusal
from tvm_npu.cli.main import main
from tvm_npu.deploy.device import launch_on_qemu
from tvm_npu.frontends.tflite.reader import import_tflite
from tvm_npu.reference import run_reference
from tvm_npu.runtime.executor import GraphRunner, generate_random_inputs

SUBTRACTION_OPTIONS = {
    **{"smoothing": 409, "one_minus_smoothing": 15975, "alternate_smoothing": 983},
    **{"alternate_one_minus_smoothing": 15401, "min_signal_remaining": 819, "spectral_subtraction_bits": 14},
}


def add_fft(builder, x, length, dtype="int16", code="SignalRfft"):
    output = builder.add_tensor((*builder.get_shape(x)[:-1], length + 2 * (code == "SignalRfft")), dtype)
    return builder.add_custom_op(code, [x], output, T=getattr(schema.TensorType, dtype.upper()), fft_length=length)


def add_filter_bank(builder, energy, channel_count, min_weight=0):
    widths = builder.rng.integers(0, 5, channel_count + 1)
    starts = builder.rng.integers(0, builder.get_shape(energy)[0] - 3, channel_count + 1)
    weights = builder.rng.integers(min_weight, 4096, (2, widths.sum() + 1))
    tables = [builder.add_constant(x, "int16") for x in (*weights, starts, widths.cumsum() - widths, widths)]
    output = builder.add_tensor((channel_count,), "uint64")
    return builder.add_custom_op("SignalFilterBank", [energy, *tables], output, num_channels=channel_count)


def add_spectral_subtraction(builder, x, clamping=False, smoothing_bits=10):
    outputs = [builder.add_tensor_like(x) for _ in range(2)]
    options = {"num_channels": builder.get_shape(x)[0], "clamping": clamping, "smoothing_bits": smoothing_bits}
    return builder.add_custom_op("SignalFilterBankSpectralSubtraction", [x], outputs, **options, **SUBTRACTION_OPTIONS)


def add_framer(builder, x, size, step, prefill):
    *batch_shape, length = builder.get_shape(x)
    outputs = [builder.add_tensor_like(x, (*batch_shape, length // step, size)), builder.add_tensor((), "bool")]
    return builder.add_custom_op("SignalFramer", [x], outputs, frame_size=size, frame_step=step, prefill=prefill)


def add_stacker(builder, x, left, right, step):
    [channel_count] = builder.get_shape(x)
    outputs = [builder.add_tensor_like(x, (channel_count * (left + right + 1),)), builder.add_tensor((), "bool")]
    options = {"stacker_left_context": left, "stacker_right_context": right, "stacker_step": step}
    return builder.add_custom_op("SignalStacker", [x], outputs, num_channels=channel_count, **options)


def add_overlap_add(builder, x, step, dtype="int16"):
    *batch_shape, frame_count, _ = builder.get_shape(x)
    output, tensor_type = builder.add_tensor_like(x, (*batch_shape, frame_count * step)), dtype.upper()
    return builder.add_custom_op(
        "SignalOverlapAdd", [x], output, T=getattr(schema.TensorType, tensor_type), frame_step=step
    )


def add_audio_frontend(builder, samples, channel_count=8):
    """Add the operators from 16 new `samples` to `channel_count` int16 features."""
    frames, _ = add_framer(builder, samples, 44, 16, True)
    window = builder.add_constant(4096 * np.hanning(44), "int16")
    windowed = builder.add_custom_op("SignalWindow", [frames, window], builder.add_tensor_like(frames), shift=12)
    frame = builder.add_op("RESHAPE", [windowed, builder.add_constant([44])], builder.add_tensor_like(frames, (44,)))
    outputs = [builder.add_tensor_like(frame), builder.add_tensor((), "int32")]
    scaled, shift = builder.add_custom_op("SignalFftAutoScale", [frame], outputs)
    energy = builder.add_tensor((33,), "uint32")
    builder.add_custom_op("SignalEnergy", [add_fft(builder, scaled, 64)], energy, start_index=0, end_index=33)
    sums, roots = add_filter_bank(builder, energy, channel_count), builder.add_tensor((channel_count,), "uint32")
    signal, noise = add_spectral_subtraction(
        builder, builder.add_custom_op("SignalFilterBankSquareRoot", [sums, shift], roots)
    )
    gains = builder.add_constant(builder.rng.integers(0, 99, 125), "int16")
    equalized = builder.add_custom_op(
        "SignalPCAN", [signal, noise, gains], builder.add_tensor_like(signal), snr_shift=6
    )
    features = builder.add_tensor((channel_count,), "int16", scale=2**-10)
    return builder.add_custom_op("SignalFilterBankLog", [equalized], features, input_correction_bits=3, output_scale=64)


def draw_magnitudes(rng, shape, dtype):
    """Draw integers whose bit lengths are uniform."""
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return values >> rng.integers(0, limits.bits, shape).astype(dtype)


def assert_definitions_match(model, feeds):
    """Compare bit for bit, also in float32."""
    runner = GraphRunner(import_tflite(model))
    for feed, result in zip(feeds, run_reference(model, feeds), strict=True):
        for position, (actual, expected) in enumerate(zip(runner.run(*feed), result.outputs, strict=True)):
            np.testing.assert_array_equal(actual, expected, f"output {position}", strict=True)


@pytest.mark.parametrize(
    ("dtype", "length", "inverse_length"), [("int16", 240, 24), ("int32", 4, 30), ("float32", 30, 16)]
)
def test_fft_matches_reference(dtype, length, inverse_length):
    builder, rng, outputs = TfliteBuilder(), np.random.default_rng(0), []
    outputs.append(builder.add_input((1,), "int16"))  # A model of only float tensors is refused.
    outputs.append(add_fft(builder, builder.add_input((2, 3, length - 3), dtype), length, dtype))
    spectrum = builder.add_input((5, inverse_length + 2), dtype)
    outputs.append(add_fft(builder, spectrum, inverse_length, dtype, "SignalIrfft"))
    model = builder.serialize_model(*outputs)
    inputs = import_tflite(model).inputs
    feeds = generate_random_inputs(inputs, 1, seed=0)
    if dtype != "float32":  # Full-scale square waves overflow, and multiples of a power of two give ties.
        limits = np.iinfo(dtype)
        for values in ([limits.min, limits.max], np.arange(-4, 4) << limits.bits - 3):
            feeds.append([rng.choice(values, x.shape).astype(x.dtype) for x in inputs])
    assert_definitions_match(model, feeds)


@pytest.mark.parametrize("length", [2, 7, 28])
def test_fft_length_without_kernel_is_refused(length):
    builder = TfliteBuilder()
    with pytest.raises(Refusal, match=f"FFT length {length} .*prime factors"):
        import_tflite(builder.serialize_model(add_fft(builder, builder.add_input((2,), "int16"), length)))


def test_auto_scale_and_energy_match_reference():
    builder, rng = TfliteBuilder(), np.random.default_rng(0)
    x = builder.add_input((8,), "int16")
    outputs = builder.add_custom_op(
        "SignalFftAutoScale", [x], [builder.add_tensor_like(x), builder.add_tensor((), "int32")]
    )
    for start, end in ((0, 4), (1, 3)):
        energy = builder.add_tensor((4,), "uint32")
        outputs.append(builder.add_custom_op("SignalEnergy", [x], energy, start_index=start, end_index=end))
    samples = [rng.integers(-1 << bits, 1 << bits, 8) for bits in range(16)]
    samples += [rng.choice([-32768, -9, -3, 0, 5], 8) for _ in range(30)] + [np.zeros(8), np.full(8, -32768)]
    assert_definitions_match(builder.serialize_model(*outputs), [[values.astype(np.int16)] for values in samples])


def test_feature_operators_match_reference():
    builder, rng, count = TfliteBuilder(), np.random.default_rng(0), 3000
    x, noise = (builder.add_input((count,), "uint32") for _ in range(2))
    squares, shift = builder.add_input((count,), "uint64"), builder.add_input((), "int32")
    gains = builder.add_weights((125,), "int16")
    outputs = [add_filter_bank(builder, x, 40, min_weight=-4096)]
    outputs += [*add_spectral_subtraction(builder, x), *add_spectral_subtraction(builder, x, True, 0)]
    outputs.append(builder.add_custom_op("SignalFilterBankSquareRoot", [squares, shift], builder.add_tensor_like(x)))
    outputs.append(builder.add_custom_op("SignalPCAN", [x, noise, gains], builder.add_tensor_like(x), snr_shift=6))
    for bits, scale in ((0, 1600), (3, 64), (1, 30000)):
        logs = builder.add_tensor((count,), "int16")
        builder.add_custom_op("SignalFilterBankLog", [x], logs, input_correction_bits=bits, output_scale=scale)
        outputs.append(logs)
    feeds = [
        [*draw_magnitudes(rng, (2, count), "uint32"), draw_magnitudes(rng, count, "uint64"), np.array(bits, np.int32)]
        for bits in (0, 3, 0)
    ]
    feeds[0][2][:9] = [0, 2, 3, 6, 7, (1 << 32) - 1, 1 << 32, (1 << 64) - 1, 65535 * 65536 + 1]
    assert_definitions_match(builder.serialize_model(*outputs), feeds)


def test_filter_bank_out_of_bounds_is_refused():
    builder = TfliteBuilder()
    x = builder.add_input((40,), "uint32")
    sums = add_filter_bank(builder, x, 8)
    builder.graph.tensors[x].shape = [5]
    with pytest.raises(Refusal, match=r"reads the frequencies \d+ to \d+ of 5"):
        import_tflite(builder.serialize_model(sums))


@pytest.mark.parametrize("accelerator", ["ethos-u55-128", "ethos-u85-256"])
def test_copies_and_sums_run_on_npu(accelerator):
    builder = TfliteBuilder()
    x, frames = builder.add_input((2, 12), "int16"), builder.add_input((2, 4, 7), "int16")
    outputs = [
        builder.add_custom_op("SignalDelay", [x], builder.add_tensor_like(x), delay_length=n) for n in (0, 5, 29)
    ]
    outputs += [*add_framer(builder, x, 9, 4, True), *add_framer(builder, x, 30, 12, True)]
    outputs += [*add_framer(builder, x, 4, 6, False)]
    outputs += [add_overlap_add(builder, frames, step) for step in (1, 3, 7)]
    weights = builder.add_weights((12,), "int16")
    outputs += [
        builder.add_custom_op("SignalWindow", [x, weights], builder.add_tensor_like(x), shift=n) for n in (0, 14)
    ]
    column = builder.add_input((1, 1, 2, 3), zero_point=-7)
    outputs.append(
        builder.add_custom_op("CIRCULAR_BUFFER", [column], builder.add_tensor_like(column, (1, 4, 2, 3)), cycles_max=1)
    )
    assert_exact(builder.serialize_model(*outputs), accelerator, cpu=False, runs=5)


def test_validity_flags_match_reference():
    builder = TfliteBuilder()
    x, vector = builder.add_input((2, 6), "int16"), builder.add_input((3,), "int16")
    outputs = [*add_framer(builder, x, 10, 2, False), *add_framer(builder, x, 13, 6, False)]
    for left, right, step in ((0, 0, 1), (2, 0, 1), (0, 2, 1), (2, 1, 3), (1, 0, 2)):
        outputs += add_stacker(builder, vector, left, right, step)
    outputs.append(add_overlap_add(builder, builder.add_input((5, 4), "float32"), 3, "float32"))
    assert_exact(builder.serialize_model(*outputs), on_npu=False, cpu=False, runs=9)


@pytest.fixture(scope="module", name="keyword_model")
def build_keyword_model():
    builder = TfliteBuilder()
    stacked, _ = add_stacker(builder, add_audio_frontend(builder, builder.add_input((16,), "int16")), 2, 0, 1)
    features = builder.add_op("QUANTIZE", [stacked], builder.add_tensor((24,), scale=0.005))
    row = builder.add_op(
        "RESHAPE", [features, builder.add_constant([1, 24])], builder.add_tensor_like(features, (1, 24))
    )
    return builder.serialize_model(add_dense(builder, row, 4), stacked)


def test_keyword_model_verifies(tmp_path, keyword_model):
    assert main(["verify", str(save_model(tmp_path, keyword_model))]) == 0


@needs_tools
def test_keyword_model_runs_on_qemu(keyword_model):
    with launch_on_qemu(build_model(keyword_model).compilation) as [runner]:
        assert_runs_match(runner, generate_reference_runs(keyword_model, 4))


def test_tflite_output_keeps_signal_operators(tmp_path, keyword_model):
    interpreter = Interpreter(compile_to_tflite(tmp_path, keyword_model))
    assert {"ethos-u", "SignalRfft", "SignalFilterBankSpectralSubtraction"} <= set(interpreter.operator_codes)
    assert not {"SignalFramer", "SignalWindow", "FULLY_CONNECTED"} & set(interpreter.operator_codes)
    assert_runs_match(interpreter, generate_reference_runs(keyword_model, 4))


def build_strided_model():
    """Return convolutions over buffers with the strides 3, 2 and 1. The last two are TFLite-Micro's defaults."""
    builder, outputs = TfliteBuilder(), []
    x = builder.add_input((1, 1, 1, 4), zero_point=5)
    for slot_count, options in ((4, flexbuffers.Dumps({"cycles_max": 3})), (3, b""), (5, b"")):
        history = builder.add_op(
            "CIRCULAR_BUFFER", [x], builder.add_tensor_like(x, (1, slot_count, 1, 4)), custom=options
        )
        weights = builder.add_weights((4, slot_count, 1, 4), axis=0)
        operands = [history, weights, builder.add_bias(history, weights)]
        x = builder.add_op("CONV_2D", operands, builder.add_tensor_like(x), padding="VALID", strideH=1, strideW=1)
        outputs.append(x)
    return builder.serialize_model(*outputs)


@pytest.mark.parametrize("accelerator", ["ethos-u55-128", "ethos-u85-256"])
def test_aborted_inferences_keep_states_and_outputs(accelerator):
    built = assert_exact(build_strided_model(), accelerator, on_npu="u85" in accelerator, cpu=False, runs=20)
    assert [x.name for x in built.graph.outputs] == ["t4", "t8", "t12"]


def test_tflite_output_leaves_aborts_to_interpreter(tmp_path):
    interpreter = Interpreter(compile_to_tflite(tmp_path, build_strided_model()))
    assert interpreter.operator_codes == ["CIRCULAR_BUFFER", "RESHAPE", "ethos-u"] * 3
    for operator in interpreter.main.operators[::3]:
        assert interpreter.main.tensors[operator.outputs[0]].isVariable
        assert operator.outputs[0] not in interpreter.offsets
