"""The stream check of every compilation rejects hardware behaviour that Vela's streams do not exercise."""

from dataclasses import replace

import pytest

import tvm_npu
from tests.fuzz.operators import RandomNetworkBuilder
from tests.models import assert_exact
from tests.samples import SHAPES
from tests.simulator.streams import assemble_payload, make_copy, make_elementwise, patch_instruction
from tests.tir_passes.networks import make_window
from tir_passes.cascader.plan import Stripe
from tvm_npu.runtime.dataflow_check import check_streams
from tvm_npu.simulator import StreamError, disassemble
from tvm_npu.simulator.decoder import decode_payload
from tvm_npu.simulator.precedent import check_precedent

ADD = (1, 0, 1024, 2048, (8, 4, 16))
SCALAR = 1 << 7
UPSCALED = {"IFM_UPSCALE": 1, "IFM_HEIGHT0_M1": 3, "IFM_HEIGHT1_M1": 3, "IFM_WIDTH0_M1": 1}
PADDED = {"KERNEL_HEIGHT_M1": 1, "IFM_PAD_BOTTOM": 1}


def replace_operation(command, name):
    return {key: value for key, value in command.items() if key != "OP_POOL"} | {name: 0}


@pytest.mark.parametrize(
    ("accepted", "rejected", "message"),
    [
        (
            make_elementwise(*ADD, 2, IFM2_BROADCAST=SCALAR),
            make_elementwise(*ADD, 4, IFM2_BROADCAST=SCALAR),
            "32-bit scalar",
        ),
        *(
            (make_elementwise(*ADD, 1, **{name: 32767}), make_elementwise(*ADD, 1, **{name: 32768}), "operand scales")
            for name in ("OPA_SCALE", "OPB_SCALE")
        ),
        *(
            (make_elementwise(*ADD), make_elementwise(*ADD, **{f"{name}_{register}_M1": size}), f"tiles a 8x4 {name} ")
            for name in ("IFM", "IFM2", "OFM")
            for register, size in (("HEIGHT0", 8), ("HEIGHT1", 8), ("WIDTH0", 4))
        ),
        *(
            (
                replace_operation(make_copy(0, 1024, **UPSCALED), name),
                replace_operation(make_copy(0, 1024, **UPSCALED, **PADDED), name),
                "nearest upscaling with padding",
            )
            for name in ("OP_CONV", "OP_DEPTHWISE")
        ),
    ],
)
def test_behaviour_without_precedent_is_rejected(accepted, rejected, message):
    check_precedent(decode_payload(assemble_payload(accepted))[1])
    with pytest.raises(StreamError, match=message):
        check_precedent(decode_payload(assemble_payload(rejected))[1])


def test_compilation_check_includes_precedent():
    compilation = tvm_npu.build(SHAPES).compilation
    program = compilation.program
    [step] = program.steps
    instructions = (x for listing in disassemble(step.payload) for x in listing.instructions)
    instruction = next(x for x in instructions if x.name == "NPU_SET_OFM_WIDTH0_M1")
    step = replace(step, payload=patch_instruction(step.payload, instruction, 999))
    with pytest.raises(RuntimeError, match="WIDTH0 1000, which has no precedent"):
        check_streams(replace(program, steps=(step,)), compilation.plan)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_convolution_fuses_upscaling_only_without_padding(padding):
    m = RandomNetworkBuilder(0)
    x = m.add_resize("RESIZE_NEAREST_NEIGHBOR", m.add_input((1, 12, 8, 16)), [24, 16], "centred")
    built = assert_exact(m.serialize_model(m.add_conv(x, 16, (*make_window(3)[:3], padding))), cpu=False)
    layers = [step.layer for step in built.compilation.plan.steps if isinstance(step, Stripe)]
    assert any(layer.weights and layer.window.upscale for layer in layers) == (padding == "VALID")
