"""Validates the simulator against the reference kernels, on streams that Vela compiled."""

from dataclasses import replace

import numpy as np
import pytest

from tests.models import TfliteBuilder, assert_outputs_equal
from tests.simulator import networks
from tests.simulator.streams import build_vela_network, patch_instruction
from tir_passes.hardware.u55.config import CONFIGS
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.tflite import file
from tvm_npu.reference import run_reference
from tvm_npu.simulator import RawNetwork, Stream, StreamError, disassemble
from tvm_npu.simulator.commands import Kernel

BENCHMARK_MODELS = ("ad01_int8", "kws_ref_model", "pretrainedResnet_quant", "vww_96_int8", "mobilenet_v2_224_mlzoo")


def generate_shuffled_inputs(model):
    """Return inputs whose shuffled values evenly cover the range of their type."""
    parsed, rng = file.parse_model(model), np.random.default_rng(0)
    graph, inputs = parsed.subgraphs[0], []
    for tensor in (file.decode_tensor(parsed, graph.tensors[index]) for index in graph.inputs):
        limits = np.iinfo(tensor.dtype)
        values = np.linspace(limits.min, limits.max, np.prod(tensor.shape)).round().astype(tensor.dtype)
        inputs.append(rng.permutation(values).reshape(tensor.shape))
    return inputs


def assert_simulated_exactly(model, targets, zero_points=None, inputs=None):
    """Return the decoded kernels and transfers of all targets, with chains split into their members."""
    inputs, actions = inputs or generate_shuffled_inputs(model), []
    [expected] = run_reference(model, [inputs])
    for target in targets:
        network = build_vela_network(model, *target)
        types = [output.dtype for output in expected.outputs]
        actual = network.run(inputs, types, network.create_memory(zero_points and zero_points(network)))
        actual = [
            simulated.reshape(reference.shape) for simulated, reference in zip(actual, expected.outputs, strict=True)
        ]
        assert_outputs_equal(actual, expected.outputs, str(target))
        actions += [x for action, *_ in network.stream.commands for x in getattr(action, "members", [action])]
    return actions


def expose_logits(model):
    """Add each softmax input as an output, since a softmax hides small errors."""
    parsed = file.parse_model(model)
    graph = parsed.subgraphs[0]
    graph.outputs += [op.inputs[0] for op in graph.operators if file.get_operator_code(parsed, op) == "SOFTMAX"]
    parsed.signatureDefs = None
    return file.serialize_model(parsed)


@pytest.mark.parametrize(("network", "dtype"), networks.CASES)
def test_small_models_on_every_u55_and_u65(network, dtype):
    targets = [(name, ("Size", "Performance")[number % 2]) for number, name in enumerate(CONFIGS)]
    assert_simulated_exactly(networks.build_model(network, dtype), targets)


@pytest.mark.parametrize("name", BENCHMARK_MODELS)
def test_benchmark_models_and_logits_are_exact(corpus, name):
    model = expose_logits((corpus / "models" / f"{name}.tflite").read_bytes())
    assert_simulated_exactly(model, [("ethos-u55-128", "Performance"), ("ethos-u55-128", "Size")])


@pytest.mark.parametrize("name", ["resnet8_16x8", "rnnoise", "mobilenet_v1_025_128_uint8", "yolo_fastest_192_face"])
def test_other_public_models(corpus, name):
    model = expose_logits((corpus / "models" / f"{name}.tflite").read_bytes())
    assert_simulated_exactly(model, [("ethos-u55-32", "Size"), ("ethos-u65-512", "Performance")])


def test_lstm(corpus):
    model = expose_logits((corpus / "models" / "mnist_lstm_int8.tflite").read_bytes())
    [hidden] = [
        t for t in file.parse_model(model).subgraphs[0].tensors if t.isVariable and file.TYPES[t.type] == "int8"
    ]
    zero_point = int(file.get_zero_points(hidden)[0])
    assert_simulated_exactly(
        model,
        [("ethos-u55-64", "Size"), ("ethos-u65-256", "Performance")],
        lambda network: [zero_point if tensor.element_bytes == 1 else 0 for tensor in network.variables],
    )


@pytest.fixture(scope="module", params=["ethos-u65-256", "ethos-u85-512"])
def chain(request):
    """Return a network, its inputs and its expected output."""
    model = networks.build_model(networks.build_convolution_chain)
    network, inputs = build_vela_network(model, request.param), generate_shuffled_inputs(model)
    return network, inputs, network.run(inputs)[0]


def find_instructions(network, name):
    return [word for entry in disassemble(network.payload) for word in entry.instructions if word.name == name]


def is_corruption_detected(corrupted, inputs, output):
    try:
        return not np.array_equal(corrupted.run(inputs)[0], output)
    except StreamError:
        return True


def test_corrupted_weights_are_detected(chain):
    network, inputs, output = chain
    assert not is_corruption_detected(replace(network), inputs, output)
    for position in np.linspace(0.2, 0.8, 5) * len(network.constants):
        constants = bytearray(network.constants)
        constants[int(position)] ^= 0x55
        assert is_corruption_detected(replace(network, constants=bytes(constants)), inputs, output)


def test_unterminated_weight_stream_does_not_exit_process(chain, capfd):
    network, inputs, output = chain
    with pytest.raises(StreamError, match="malformed weight stream"):
        replace(network, constants=bytes(len(network.constants))).run(inputs)
    assert capfd.readouterr() == ("", "")
    assert not is_corruption_detected(replace(network), inputs, output)


@pytest.mark.parametrize("register", ["IFM_BASE0", "OFM_BASE0", "WEIGHT_BASE", "SCALE_BASE", "DMA0_SRC", "DMA0_DST"])
def test_shifted_addresses_are_detected(chain, register):
    network, inputs, output = chain
    writes = find_instructions(network, f"NPU_SET_{register}")
    for word in (writes[0], writes[-1]):
        assert is_corruption_detected(
            replace(network, payload=patch_instruction(network.payload, word, word.value + 16)), inputs, output
        )


@pytest.mark.parametrize(("accelerator", "dtype"), [("ethos-u55-64", "int8"), ("ethos-u85-256", "int16")])
@pytest.mark.parametrize("wait", ["DMA_WAIT", "KERNEL_WAIT"])
def test_removed_waits_are_detected(accelerator, dtype, wait):
    network = build_vela_network(networks.build_model(networks.build_activations, dtype), accelerator)
    word = find_instructions(network, f"NPU_OP_{wait}")[0]
    with pytest.raises(StreamError, match=f"a {wait} is missing"):
        Stream(patch_instruction(network.payload, word, 0, "OP_PMU_MASK"))


def test_excessive_blockdep_is_detected():
    network = build_vela_network(networks.build_model(networks.build_softmax))
    word = [word for word in find_instructions(network, "NPU_SET_BLOCKDEP") if word.value == 0][-1]
    with pytest.raises(StreamError, match=r"BLOCKDEP 1.*0 is safe"):
        Stream(patch_instruction(network.payload, word, 1))


def test_invalid_files_and_inputs_are_refused(chain, tmp_path):
    network, inputs, _ = chain
    with pytest.raises(Refusal, match="takes inputs"):
        network.run([inputs[0].astype(np.int16)])
    np.savez(tmp_path / "other.npz", x=[1])
    np.save(tmp_path / "array.npy", [1])
    (tmp_path / "text.npz").write_text("hello")
    for name in ("other.npz", "array.npy", "text.npz", "absent.npz"):
        with pytest.raises(Refusal, match="not a network in raw format"):
            RawNetwork.load(tmp_path / name)


def test_convolution_may_change_signedness():
    """Vela folds a conversion between int8 and uint8 into a convolution, which justifies doing the same."""

    def build_convolution(dtype, zero_point):
        model = TfliteBuilder()
        x, weights = model.add_input((1, 8, 8, 8), zero_point=3), model.add_weights((8, 3, 3, 8), axis=0)
        y = model.add_tensor((1, 8, 8, 8), dtype, 0.3, zero_point)
        return model.serialize_model(
            model.add_op("CONV_2D", [x, weights, model.add_bias(x, weights)], y, strideH=1, strideW=1)
        )

    signed, network = build_convolution("int8", -5), build_vela_network(build_convolution("uint8", 123))
    inputs = generate_shuffled_inputs(signed)
    [expected] = run_reference(signed, [inputs])
    [kernel] = (action for action, *_ in network.stream.commands if isinstance(action, Kernel))
    assert (kernel.ifm.dtype, kernel.ofm.dtype) == ("int8", "uint8")
    [actual] = network.run(inputs, ["uint8"])
    assert_outputs_equal([actual.ravel()], [expected.outputs[0].ravel().view(np.uint8) ^ 128])
