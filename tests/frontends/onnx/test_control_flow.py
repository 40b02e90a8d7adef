"""If, Loop, Scan and local functions in ONNX models."""

import numpy as np
import onnx
import pytest

import tvm_npu
from tests.frontends.onnx.models import assert_close, save_model

_PROLOGUE = """
    scale = Constant<value = float {0.05}>()
    zero = Constant<value = int8 {0}>()
    real = DequantizeLinear(x, scale, zero)
"""


def parse_model(body, signature="(int8[3, 4] x) => (int8[3, 4] y)", functions=""):
    header = '<ir_version: 10, opset_import: ["": 21, "local": 1]>'
    return onnx.parser.parse_model(f"{header} main {signature} {{ {_PROLOGUE} {body} }} {functions}")


def parse_loop(trip_count, signature="(int8[3, 4] x) => (int8[3, 4] y)"):
    body = f"""
        {trip_count}
        initial = Constant<value = int8[4] {{1, 2, 3, 4}}>()
        last, y = Loop(count, "", initial) <body = step (int64 i, bool go, int8[4] state) =>
            (bool again, int8[4] next, int8[4] row) {{
            again = Identity(go)
            term = Gather(real, i)
            previous = DequantizeLinear(state, scale, zero)
            total = Add(previous, term)
            next = QuantizeLinear(total, scale, zero)
            row = Identity(next)
        }}>
    """
    return parse_model(body, signature)


def test_loop_is_unrolled_on_npu(tmp_path):
    assert_close(parse_loop("count = Constant<value = int64 {3}>()"), tmp_path)


def test_data_dependent_loop_is_refused(tmp_path):
    with pytest.raises(tvm_npu.Refusal, match="fixed number of iterations"):
        tvm_npu.load(save_model(parse_loop("", "(int8[3, 4] x, int64 count) => (int8[3, 4] y)"), tmp_path))


def test_scan_is_unrolled_on_npu(tmp_path):
    body = """
        initial = Constant<value = int8[3] {-9, 0, 50}>()
        last, y = Scan(initial, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [1],
            body = step (int8[3] state, int8[3] column) => (int8[3] next, int8[3] row) {
                next = Max(state, column)
                row = Identity(next)
            }
        >
    """
    assert_close(parse_model(body), tmp_path)


@pytest.mark.parametrize("is_constant", [False, True])
def test_branches_and_functions_are_inlined(is_constant, tmp_path):
    body = """
        result = If(condition) <
            then_branch = first () => (float[3, 4] a) { a = local.Square(real) },
            else_branch = second () => (float[3, 4] b) { b = Tanh(real) }
        >
        y = QuantizeLinear(result, scale, zero)
    """
    function = '<domain: "local", opset_import: ["": 21]> Square (p) => (q) { q = Mul(p, p) }'
    if is_constant:
        model = parse_model("condition = Constant<value = bool {1}>()" + body, functions=function)
    else:
        model = parse_model(body, "(int8[3, 4] x, bool condition) => (int8[3, 4] y)", function)
    built = assert_close(model, tmp_path, on_npu=is_constant)
    x = np.full((3, 4), 40, np.int8)
    assert (built.run(x, *[np.True_] * (not is_constant))[0] == 80).all()


def test_exponential_inlining_is_refused(tmp_path):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    functions = [f"{header} F{n} (p) => (q) {{ r = local.F{n + 1}(p) q = local.F{n + 1}(r) }}" for n in range(40)]
    with pytest.raises(tvm_npu.Refusal, match="after inlining its functions"):
        tvm_npu.load(save_model(parse_model("y = local.F0(x)", functions=" ".join(functions)), tmp_path))
