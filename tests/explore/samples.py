"""A model whose tensor names contain markup, template syntax and control characters."""

from tests.models import TfliteBuilder
from tests.samples import add_dense

NAMES = (
    '<img src=x onerror="alert(1)">',
    "</style><script>f()</script>",
    "it's \"*/ [bold]$x^$ {{ 7 }} &amp;",
    "畳み込み层/свёртка/التفاف",
    "a\x1b[31m\x00\u202eb",
)


def make_special_names_model():
    builder = TfliteBuilder()
    x = builder.add_input((1, 64))
    first = add_dense(builder, x, 64)
    second = add_dense(builder, first, 64)
    dequantized = builder.add_op("DEQUANTIZE", [add_dense(builder, second, 64)], builder.add_tensor((1, 64), "float32"))
    for tensor, name in zip((x, first, second, builder.graph.operators[2].outputs[0], dequantized), NAMES, strict=True):
        builder.graph.tensors[tensor].name = name
    return builder.serialize_model(dequantized)
