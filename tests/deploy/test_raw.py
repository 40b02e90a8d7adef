"""The initial values of variables in the raw format."""

import numpy as np
import pytest

import tvm_npu
from tests.deploy.firmware import generate_reference_runs
from tests.models import TfliteBuilder, assert_outputs_equal, build_model
from tests.samples import add_dense
from tvm_npu.simulator.raw import RawNetwork

INITIAL_VALUES = {"short": np.int8([[1, 0, -2, 0, 0]]), "long": np.int8([[*range(1, 10), 0]])}


def build_stateful_model():
    model = TfliteBuilder()
    model.initialize_resources(**INITIAL_VALUES)
    outputs = []
    for name, value in INITIAL_VALUES.items():
        x, handle = model.add_input(value.shape), model.add_resource_handle(name)
        total = model.add_op(
            "ADD", [model.add_op("READ_VARIABLE", [handle], model.add_tensor_like(x)), x], model.add_tensor_like(x)
        )
        model.add_op("ASSIGN_VARIABLE", [handle, total], [])
        outputs.append(add_dense(model, total, 4))
    return model.serialize_model(*outputs)


def export_arrays(model, directory):
    path, _ = build_model(model).export(directory, "raw")
    with np.load(path, allow_pickle=False) as raw:
        return {key: raw[key] for key in raw if not key.endswith("_quantization")}


def load_network(arrays, directory):
    np.savez(directory / "edited.npz", **arrays)
    return RawNetwork.load(directory / "edited.npz")


@pytest.fixture(scope="module")
def arrays(tmp_path_factory):
    return export_arrays(build_stateful_model(), tmp_path_factory.mktemp("raw"))


def test_variable_data_has_vela_layout(arrays):
    assert arrays["variable_data"].tolist() == [b"\x01\x00\xfe", bytes(range(1, 10))]
    assert arrays["variable_data_size"].tolist() == [5, 10]


def test_variable_keys_are_empty_without_state(tmp_path):
    model = TfliteBuilder()
    arrays = export_arrays(model.serialize_model(add_dense(model, model.add_input((1, 8)), 4)), tmp_path)
    assert arrays["variable_data"].shape == arrays["variable_data_size"].shape == (0,)


@pytest.mark.parametrize("layout", ["vela", "flat"])
def test_reader_restores_initial_values(arrays, tmp_path, layout):
    if layout == "flat":  # as earlier releases wrote it
        arrays = {key: value for key, value in arrays.items() if key != "variable_data_size"}
        arrays["variable_data"] = np.concatenate(list(INITIAL_VALUES.values()), axis=None).view(np.uint8)
    network = load_network(arrays, tmp_path)
    memory = network.create_memory(zero_points=[77, 77])
    for inputs, expected in generate_reference_runs(build_stateful_model(), 2):
        assert_outputs_equal([x.reshape(1, 4) for x in network.run(inputs, memory=memory)], expected)


def test_variable_without_data_starts_at_zero_point(arrays, tmp_path):
    network = load_network(arrays | {"variable_data": [b"", b"\x03"], "variable_data_size": [0, 10]}, tmp_path)
    memory = network.create_memory(zero_points=[7, 7])
    actual = [memory[region][start:end].tolist() for region, start, end in (x.span for x in network.variables)]
    assert actual == [[7] * 5, [3] + [0] * 9]


@pytest.mark.parametrize("sizes", [[5], [5, 11], [2, 10]])
def test_inconsistent_variable_sizes_are_refused(arrays, tmp_path, sizes):
    with pytest.raises(tvm_npu.Refusal, match="not a network in raw format"):
        load_network(arrays | {"variable_data_size": sizes}, tmp_path)
