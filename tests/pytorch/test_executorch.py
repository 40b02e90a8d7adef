"""The payloads of a `.pte` compute what `tvm_npu.build` computes."""

import numpy as np
import pytest
import torch
from executorch import exir
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner, VelaExternalBlockPlacements
from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs
from torch import nn

import tvm_npu
from tests.models import assert_outputs_equal
from tests.pytorch.programs import Network, quantize_module, run_module
from tests.pytorch.pte import read_delegate_calls, run_pte
from tvm_npu.executorch import to_edge_transform_and_lower


def lower_program(program, target="ethos-u55-128", spec_options=None, **keywords):
    partitioner = EthosUPartitioner(EthosUCompileSpec(target, **spec_options or {}))
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner], **keywords)
    return edge, edge.npu_reports["forward"]


def make_convnet(memory_format=torch.contiguous_format):
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 4, 3), nn.Hardswish(), nn.Upsample(scale_factor=2)
    )
    inputs = (torch.randn(1, 3, 16, 16).to(memory_format=memory_format),)
    return quantize_module(module, inputs), inputs


@pytest.fixture(scope="module")
def convnet():
    return make_convnet()


@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u65-256", "ethos-u85-256"])
def test_pte_equals_build(convnet, target):
    program, inputs = convnet
    edge, report = lower_program(program, target)
    assert ([built.report["accelerator"] for built in report.delegates], report.cpu_layers) == ([target], {})
    assert_outputs_equal(run_pte(edge, inputs), tvm_npu.build(program, target).run(inputs[0].numpy()))


def test_reader_runs_vela_pte(convnet):
    program, inputs = convnet
    edge = exir.to_edge_transform_and_lower(
        program, partitioner=[EthosUPartitioner(EthosUCompileSpec("ethos-u55-128"))]
    )
    step = tvm_npu.build(program, integer_io=True).report["outputs"][0]["scale"]
    assert np.abs(run_pte(edge, inputs)[0] - run_module(program.module(), inputs)[0]).max() < 2.5 * step


def test_channels_last_tensors_keep_memory_order():
    program, inputs = make_convnet(torch.channels_last)
    edge, report = lower_program(program)
    assert report.delegates[0].report["inputs"][0]["shape"] == [1, 16, 16, 3]
    assert_outputs_equal(run_pte(edge, inputs), tvm_npu.build(program).run(inputs[0].numpy()))


def test_budgets_bound_scratch(convnet):
    program, _ = convnet
    minimum = tvm_npu.build(program, "ethos-u55-128", integer_io=True, sram_budget="min").report["sram_bytes"]
    for keywords in ({"sram_budget": minimum + 64}, {"spec_options": {"max_scratch_size": minimum + 64}}):
        [(network, _)] = read_delegate_calls(lower_program(program, **keywords)[0].to_executorch().buffer)
        assert network.sizes[1] <= minimum + 64
    with pytest.raises(tvm_npu.Refusal, match="SRAM"):
        lower_program(program, sram_budget=100)


def test_spec_options_and_transform_passes_apply(convnet):
    program, inputs = convnet
    placements = VelaExternalBlockPlacements(weight_data="weights")
    spec_options = {"external_block_placements": placements, "plan_delegate_scratch": True}
    edge, report = lower_program(program, spec_options=spec_options | {"extra_flags": ["--optimise Size"]})
    assert report.delegates[0].report["optimise"] == "Size"
    edge = edge.transform([QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])])
    [delegate] = (module for module in edge.exported_program().graph_module.children())
    store = delegate.named_data_store_output
    named_data = {key: store.buffers[entry.buffer_index] for key, entry in store.external_data["weights"].items()}
    values = np.random.default_rng(0).integers(-128, 128, inputs[0].shape, np.int8)
    expected = tvm_npu.build(program, integer_io=True).run(values)
    assert_outputs_equal(run_pte(edge, [torch.from_numpy(values)], named_data), expected)


def test_unsupported_operator_splits_delegates():
    torch.manual_seed(0)

    def apply_layers(m, x):
        y = m.first(x)
        return m.last(m.middle(y).sort().values + y), y

    module = Network(apply_layers, first=nn.Linear(8, 8), middle=nn.Linear(8, 8), last=nn.Linear(8, 4))
    program = quantize_module(module, inputs := (torch.randn(2, 8),), "xnnpack")
    edge, report = lower_program(program, optimise="Size", cycle_budget=100_000)
    assert len(report.delegates) == 2
    assert sum(built.report["cycle_budget"] for built in report.delegates) <= 100_000
    assert "no kernel for these operators: 'sort'" in str(report)
    for actual, expected in zip(run_pte(edge, inputs), run_module(program.module(), inputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=np.ptp(expected) / 100)


def test_mutated_buffer_stays_outside_delegate():
    def apply_streaming_convolution(m, x):
        window = torch.cat([m.history, x], 2)
        m.history.copy_(window[:, :, -2:])
        return m.conv(window)

    torch.manual_seed(0)
    module = Network(apply_streaming_convolution, conv=nn.Conv1d(4, 8, 3), history=torch.zeros(1, 4, 2))
    program = quantize_module(module, (torch.randn(1, 4, 6),))
    built, (edge, _) = tvm_npu.build(program), lower_program(program)
    for x in torch.randn(3, 1, 4, 6):
        assert_outputs_equal(run_pte(edge, [x]), built.run(x.numpy()))


@pytest.mark.parametrize("name", ["unet", "convnet_int16", "transformer_block", "mobilenet_xnnpack"])
def test_corpus_pte_equals_build(corpus, name):
    path = corpus / "pytorch" / f"{name}.pt2"
    edge, report = lower_program(torch.export.load(path))  # This unpickles, so it is only for files that you trust.
    assert (len(report.delegates), report.cpu_layers) == (1, {})
    with np.load(path.with_suffix(".npz")) as arrays:
        x = arrays["input_0"]
    assert_outputs_equal(run_pte(edge, [torch.from_numpy(x)]), tvm_npu.build(path).run(x))
