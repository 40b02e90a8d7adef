"""Export sequence models with random weights from PyTorch, through ONNX Runtime's quantizer and through PT2E.

    python scripts/sequence_models/export_torch.py MODELS_DIR [NAME...] [--formats onnx pt2]

This needs the extras `executorch` and `onnx`, and onnxscript. A name with the suffix `_int16` has 16-bit activations.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import torch
from onnxruntime import quantization
from torch import nn
from torch.nn import functional
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from tests.pytorch.programs import Network, create_quantizer

CALIBRATION_SAMPLE_COUNT = 16
TOKENS_SHAPE, STEPS_SHAPE = (8, 16), (4, 8)  # The input of an encoder variant, and of a recurrent one.


class Embedding(nn.Module):
    """Prepends a class token, and adds a position embedding."""

    def __init__(self, token_count, width):
        super().__init__()
        self.class_token = nn.Parameter(0.05 * torch.randn(1, 1, width))
        self.positions = nn.Parameter(0.05 * torch.randn(1, token_count + 1, width))

    def forward(self, x):
        return torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], 1) + self.positions


class EncoderBlock(nn.Module):
    """A pre-norm block around `scaled_dot_product_attention`."""

    def __init__(self, width=16, head_count=2, norm=nn.LayerNorm, approximate="none", is_causal=False):
        super().__init__()
        self.head_count, self.is_causal = head_count, is_causal
        self.norm, self.qkv, self.projection = norm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            norm(width), nn.Linear(width, 2 * width), nn.GELU(approximate), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        qkv = self.qkv(self.norm(x)).reshape(*x.shape[:2], 3, self.head_count, -1).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(*qkv.unbind(0), is_causal=self.is_causal)
        x = x + self.projection(heads.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(x)


def create_encoder_layer(width=16, head_count=2, mlp_width=32, **options):
    return nn.TransformerEncoderLayer(width, head_count, mlp_width, activation="gelu", batch_first=True, **options)


def create_vit():
    return Network(
        lambda self, image: self.head(self.encoder(self.patches(image).flatten(2).transpose(1, 2))[:, 0]),
        patches=nn.Conv2d(3, 64, 8, stride=8),
        encoder=nn.Sequential(Embedding(36, 64), EncoderBlock(64, 4), EncoderBlock(64, 4), nn.LayerNorm(64)),
        head=nn.Linear(64, 10),
    )


def create_keyword_transformer():
    blocks = [create_encoder_layer(64, 1, 256) for _ in range(2)]
    return Network(
        lambda self, features: self.head(self.encoder(features)[:, 0]).softmax(-1),
        encoder=nn.Sequential(nn.Linear(40, 64), Embedding(49, 64), *blocks),
        head=nn.Linear(64, 12),
    )


def create_gru():
    return Network(
        lambda self, features: self.head(self.gru(features)[0][:, -1]).softmax(-1),
        gru=nn.GRU(10, 64, batch_first=True),
        head=nn.Linear(64, 12),
    )


def create_recurrent_variant(layer_class, **options):
    return Network(
        lambda self, x: self.head(self.layer(x)[0]),
        layer=layer_class(8, 16, batch_first=True, **options),
        head=nn.Linear(32 if options.get("bidirectional") else 16, 4),
    )


def create_attention_variant(get_masks):
    return Network(
        lambda self, x: self.attention(x, x, x, **get_masks(self, x))[0],
        attention=nn.MultiheadAttention(16, 2, batch_first=True),
        causal_mask=torch.full((8, 8), -20.0).triu(1),
    )


MODELS = {
    "vit": ((3, 48, 48), create_vit),
    "kwt": ((49, 40), create_keyword_transformer),
    "gru": ((25, 10), create_gru),
    "pre_norm": (TOKENS_SHAPE, lambda: create_encoder_layer(norm_first=True)),
    "post_norm": (TOKENS_SHAPE, create_encoder_layer),
    "rms_norm": (TOKENS_SHAPE, lambda: EncoderBlock(norm=nn.RMSNorm)),
    "group_norm": ((8, 6, 6), lambda: nn.Sequential(nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8))),
    "tanh_gelu": (TOKENS_SHAPE, lambda: nn.Sequential(nn.Linear(16, 32), nn.GELU("tanh"), nn.Linear(32, 8))),
    "mean_pooling": (TOKENS_SHAPE, lambda: Network(lambda self, x: self.dense(x).mean(1), dense=nn.Linear(16, 16))),
    "attention": (TOKENS_SHAPE, lambda: create_attention_variant(lambda self, x: {})),
    "causal_mask": (TOKENS_SHAPE, lambda: EncoderBlock(is_causal=True)),
    "finite_causal_mask": (
        TOKENS_SHAPE,
        lambda: create_attention_variant(lambda self, x: {"attn_mask": self.causal_mask}),
    ),
    "finite_padding_mask": (
        TOKENS_SHAPE,
        lambda: create_attention_variant(
            lambda self, x: {"key_padding_mask": torch.where(x[:, :, 0] < -1, -20.0, 0.0)}
        ),
    ),
    "padding_mask": (
        TOKENS_SHAPE,
        lambda: create_attention_variant(lambda self, x: {"key_padding_mask": x[:, :, 0] < -1}),
    ),
    "gru_two_layers": (STEPS_SHAPE, lambda: create_recurrent_variant(nn.GRU, num_layers=2)),
    "gru_bidirectional": (STEPS_SHAPE, lambda: create_recurrent_variant(nn.GRU, bidirectional=True)),
    "lstm": (STEPS_SHAPE, lambda: create_recurrent_variant(nn.LSTM)),
    "lstm_two_layers": (STEPS_SHAPE, lambda: create_recurrent_variant(nn.LSTM, num_layers=2)),
    "lstm_bidirectional": (STEPS_SHAPE, lambda: create_recurrent_variant(nn.LSTM, bidirectional=True)),
    "rnn": (STEPS_SHAPE, lambda: create_recurrent_variant(nn.RNN)),
}
INT16_MODELS = ("pre_norm", "rms_norm", "group_norm", "lstm")


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.feeds = iter({"x": sample.numpy()} for sample in samples)

    def get_next(self):
        return next(self.feeds, None)


def create_model(name: str) -> tuple[nn.Module, torch.Tensor]:
    """Return the model and its calibration samples."""
    torch.manual_seed(0)
    shape, create_module = MODELS[name.removesuffix("_int16")]
    module = create_module().eval()
    for parameter in module.parameters():  # The exporters would remove untrained gains of 1 and biases of 0.
        if parameter.min() == parameter.max():
            parameter.data += 0.1 * torch.randn_like(parameter)
    return module, torch.randn(CALIBRATION_SAMPLE_COUNT, 1, *shape)


def export_onnx(path: Path) -> None:
    module, samples = create_model(path.stem)
    activation_type = quantization.QuantType.QInt16 if path.stem.endswith("_int16") else quantization.QuantType.QInt8
    with tempfile.TemporaryDirectory() as directory:
        float_path = Path(directory) / "float.onnx"
        torch.onnx.export(module, (samples[0],), float_path, input_names=["x"], verbose=False)
        quantization.quantize_static(
            float_path,
            path,
            CalibrationReader(samples),
            activation_type=activation_type,
            extra_options={"ForceQuantizeNoInputCheck": True},  # Otherwise a recurrent layer's input stays float32.
        )


def export_pt2(path: Path) -> None:
    module, samples = create_model(path.stem)
    quantizer = create_quantizer("int16" if path.stem.endswith("_int16") else "int8")
    prepared = prepare_pt2e(torch.export.export(module, (samples[0],)).module(check_guards=False), quantizer)
    for sample in samples:
        prepared(sample)
    torch.export.save(torch.export.export(convert_pt2e(prepared), (samples[0],)), path)


EXPORTERS = {"onnx": export_onnx, "pt2": export_pt2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("names", nargs="*", default=[*MODELS, *(f"{name}_int16" for name in INT16_MODELS)])
    parser.add_argument("--formats", nargs="+", choices=EXPORTERS, default=list(EXPORTERS))
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        for suffix in arguments.formats:
            EXPORTERS[suffix](arguments.output_directory / f"{name}.{suffix}")


if __name__ == "__main__":
    main()
