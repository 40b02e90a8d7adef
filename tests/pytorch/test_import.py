"""The converters and the NumPy reference agree with PyTorch, for programs in memory and in archives."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tvm_npu
from tests.pytorch.programs import Network, quantize_module, run_module
from tvm_npu.frontends.pytorch import file
from tvm_npu.frontends.pytorch.normalize import normalize_program
from tvm_npu.frontends.pytorch.reader import convert_program
from tvm_npu.reference.pytorch import run_program
from tvm_npu.runtime.executor import GraphRunner
from tvm_npu.verification import verify


def apply_elementwise(_, x):
    y, positive = x.flip(1), x.abs() + 0.1
    functions = [F.silu, F.mish, F.selu, F.leaky_relu, F.relu6, F.hardswish, F.hardsigmoid, F.gelu, F.logsigmoid]
    functions += [torch.sign, torch.expm1, torch.tan, torch.sinh, torch.cosh, torch.round, torch.ceil, torch.erf]
    return (
        *(function(x) for function in functions),
        *(function(x / 5) for function in (torch.acos, torch.asin, torch.atan, torch.atanh)),
        x.logit(0.1),
        *(function(positive) for function in (torch.log2, torch.log10, torch.log1p, torch.rsqrt, torch.reciprocal)),
        *(F.elu(x, 0.5), F.celu(x, 2), F.softplus(x, 3, 2), F.threshold(x, 0.2, -1), F.glu(x, 1), F.hardtanh(x)),
        *(torch.add(x, y, alpha=2), 1 - x, x % 0.7, x // 0.3, torch.div(x, 0.3, rounding_mode="trunc"), 2**x, x**3),
        *(x.clamp(max=0.2), x.clamp(y, positive), torch.where((x > 0) & ~(y <= x), x, 2), x.masked_fill(y < 0, 3)),
        *(torch.max(x, y), (x * 4).to(torch.int32) * 3, (x > 1).any(1), x.type_as(y), F.prelu(x, y[0, :, 0, 0])),
    )


def apply_reductions(m, x):
    return (
        *(x.sum(), x.mean((1, -1), True), x.amin(2), *x.max(1), x.argmin(), x.var(1), x.std((2, 3), correction=0)),
        *(x.norm(1, 1), F.normalize(x), x.cumsum(2), x.softmax(1), x.log_softmax(-2), F.rms_norm(x, [6])),
        *(*x.topk(2, 1), m.batch(x), m.group(x), m.instance(x), m.layer(x)),
    )


def apply_layout(m, x):
    return (
        *(F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2), x.roll(3), x.roll((1, -2), (1, 3))),
        *(F.pad(x, (1, 2, 2, 0), mode) for mode in ("reflect", "replicate", "circular")),
        *(F.pad(x, (-1, 2), value=0.5), *x.chunk(2, 1), *x.split(4, 2), *x.unbind(1), x.narrow(2, -3, 2), x.mT),
        *(x[:, m.index], x[:, :, m.index[:, None], m.index], x[..., 1::2], x.repeat(2, 1, 1, 1, 2), x.tile(2)),
        *(x.gather(2, m.index.expand(1, 2, 2, 3)), x.repeat_interleave(2, 1), x.unfold(2, 3, 2), x.movedim(1, -1)),
        *(x.tril(1), x + torch.eye(6) * torch.arange(1, 13, 2) + torch.linspace(0, 1, 6), torch.stack([x, -x], -1)),
        *(x.slice_scatter(-x[:, :2], 1, 0, 4, 2), x.select_scatter(x[:, 0], 1, -1), F.embedding(m.index, x[0, 0])),
        torch.full_like(x, 2) * x + x.new_ones(6),
    )


def apply_windows(m, x):
    row = x[:, :, 0]
    return (
        *(
            m.volume(x[None]),
            m.same(x),
            m.grouped(x[0]),
            m.transposed(x),
            m.transposed_1d(row),
            F.max_pool1d(row, 3, 2, 1),
        ),
        *(F.max_pool2d(x, 3, 2, ceil_mode=True), F.max_pool2d(x, 2, 2, 1, 2, ceil_mode=True), F.avg_pool1d(row, 2)),
        *(F.avg_pool2d(x, 3, 2, 1, True, counts) for counts in (True, False)),
        *(F.avg_pool2d(x, 2, 1, 1, divisor_override=3), F.adaptive_avg_pool2d(x, (4, 3)), F.adaptive_max_pool2d(x, 4)),
        *(F.interpolate(x, scale_factor=1.7, mode=mode) for mode in ("nearest", "nearest-exact", "bilinear")),
        *(F.interpolate(x, (4, 11), mode="bilinear", align_corners=True), F.interpolate(row, 9, mode="linear")),
    )


def apply_sequences(m, x):
    tokens, matrix = x[0, :2, :3], x[0, 0]
    return (
        *(m.lstm(tokens), m.gru(tokens), m.rnn(tokens), m.lstm_cell(matrix), m.gru_cell(matrix)),
        *(F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True), matrix @ matrix[0]),
        *(torch.einsum("bij,bkj->kbi", tokens, tokens), torch.addmm(matrix, matrix, matrix.T, beta=2, alpha=3)),
    )


FLOAT_NETWORKS = {
    "elementwise": lambda: Network(apply_elementwise),
    "reductions": lambda: Network(
        apply_reductions,
        batch=nn.BatchNorm2d(4),
        group=nn.GroupNorm(2, 4),
        instance=nn.InstanceNorm2d(4, affine=True),
        layer=nn.LayerNorm([6, 6]),
    ),
    "layout": lambda: Network(apply_layout, index=torch.tensor([3, 0, 2])),
    "windows": lambda: Network(
        apply_windows,
        volume=nn.Conv3d(1, 2, 3, (2, 1, 2), 1),
        same=nn.Conv2d(4, 3, (2, 3), padding="same", dilation=(1, 2)),
        grouped=nn.Conv2d(4, 6, 3, 2, 1, groups=2),
        transposed=nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
        transposed_1d=nn.ConvTranspose1d(4, 2, 4, 3),
    ),
    "sequences": lambda: Network(
        apply_sequences,
        lstm=nn.LSTM(6, 2, batch_first=True, bidirectional=True),
        gru=nn.GRU(6, 2, 2, bias=False),
        rnn=nn.RNN(6, 2, nonlinearity="relu"),
        lstm_cell=nn.LSTMCell(6, 2),
        gru_cell=nn.GRUCell(6, 2),
    ),
}


@pytest.mark.parametrize("name", FLOAT_NETWORKS)
def test_float_operators_match_pytorch(name, tmp_path):
    torch.manual_seed(0)
    module, inputs = FLOAT_NETWORKS[name]().eval(), (torch.randn(1, 4, 6, 6),)
    for parameter in module.parameters():
        nn.init.uniform_(parameter, -1, 1)
    torch.export.save(torch.export.export(module, inputs), tmp_path / "model.pt2")
    program = file.parse_model((tmp_path / "model.pt2").read_bytes())
    imported = GraphRunner(convert_program(program)).run(inputs[0].numpy())
    values = run_program(program := normalize_program(program), [inputs[0].numpy()])
    for output, actual, expected in zip(program.outputs, imported, run_module(module, inputs), strict=True):
        np.testing.assert_allclose(values[output], expected, 1e-4, 1e-4, err_msg=f"reference of {output}", strict=True)
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-4, err_msg=f"import of {output}", strict=True)


@pytest.mark.parametrize("kind", ["int8", "int16", "xnnpack"])
def test_exported_program_equals_its_archive(kind, tmp_path):
    torch.manual_seed(0)
    stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
    module = Network(lambda m, x: m.head(m.stem(x).mean((2, 3))), stem=stem, head=nn.Linear(8, 5))
    program = quantize_module(module, inputs := (torch.randn(1, 3, 8, 8),), kind)
    torch.export.save(program, path := tmp_path / "model.pt2")
    built = tvm_npu.build(program, integer_io=True)
    assert built.report == tvm_npu.build(path, integer_io=True).report
    assert not built.report["cpu_ops"]
    assert verify(built, path).is_exact
    assert {"stem.0", "head"} <= {node.name for node in tvm_npu.partition(program).nodes}
    assert "stem.0" in repr(tvm_npu.explain(program))
    [actual], [expected] = (
        tvm_npu.build(tvm_npu.load(program)).run(inputs[0].numpy()),
        run_module(program.module(), inputs),
    )
    assert np.abs(actual - expected).max() < 2.5 * built.report["outputs"][0]["scale"]


def test_missing_steps_are_refused(tmp_path):
    module, inputs, path = nn.Linear(4, 2), (torch.ones(3, 4),), tmp_path / "model.pt"
    dynamic = torch.export.export(module, inputs, dynamic_shapes=[{0: torch.export.Dim("batch")}])
    for model, message in [
        (module, "ExportedProgram"),
        (torch.export.export(module, inputs), "float"),
        (dynamic, "dynamic"),
    ]:
        with pytest.raises(tvm_npu.Refusal, match=message):
            tvm_npu.load(model)
    savers = {
        "checkpoint": lambda: torch.save(module.state_dict(), path),
        "dynamic_shapes": lambda: torch.export.save(dynamic, path.open("wb", buffering=0)),
    }
    for message, save in savers.items():
        save()
        with pytest.raises(tvm_npu.Refusal, match=message):
            tvm_npu.load(path)
