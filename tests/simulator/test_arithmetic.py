"""Behaviour that Vela's streams rarely or never exercise, tested on directly assembled streams."""

import numpy as np
import pytest

from tests.simulator.streams import assemble_payload, make_copy, make_dma, make_elementwise, make_random_memory
from tvm_npu.simulator import Stream, disassemble

MUL, ADD, CLZ, SHR, SHL = 0, 1, 7, 8, 9
DOUBLE, TRUNCATE, NATURAL = range(3)
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


def run_elementwise(mode, a, b, **options):
    memory = {1: np.array([*a, *b, *a], np.int32).view(np.uint8)}
    Stream(assemble_payload(make_elementwise(mode, 0, 4 * len(a), 8 * len(a), (1, 1, len(a)), **options))).run(memory)
    return memory[1].view(np.int32)[2 * len(a) :].tolist()


def test_rounding_modes():
    values, one = [-6, -5, -2, 2, 5, 6], [2**30] * 6  # in quarters
    assert run_elementwise(MUL, values, one, scale=(1, 32), rounding=NATURAL) == [-1, -1, 0, 1, 1, 2]
    assert run_elementwise(MUL, values, one, scale=(1, 32), rounding=TRUNCATE) == [-1, -1, 0, 0, 1, 1]
    assert run_elementwise(MUL, values, one, scale=(1, 32), rounding=DOUBLE) == [-2, -1, -1, 1, 2, 2]
    assert run_elementwise(SHR, [-3, 3, 7, 7], [1, 1, 0, 63]) == [-1, 2, 7, 0]


def test_32_bit_results_saturate():
    assert run_elementwise(ADD, [INT32_MAX, INT32_MIN], [1, -1]) == [INT32_MAX, INT32_MIN]
    assert run_elementwise(MUL, [INT32_MIN, INT32_MIN, 3], [INT32_MIN, INT32_MAX, 5], scale=(77, 0)) == [
        INT32_MAX,
        INT32_MIN,
        15,
    ]
    assert run_elementwise(MUL, [INT32_MIN, INT32_MIN], [INT32_MIN, INT32_MAX], scale=(1, 63)) == [1, 0]
    assert run_elementwise(SHL, [1, -1, 3], [31, 31, 2]) == [INT32_MAX, INT32_MIN, 12]


def test_leading_zeros():
    assert run_elementwise(CLZ, [0, 1, 255, 256, INT32_MAX, -1], [0] * 6) == [32, 31, 24, 23, 1, 0]


def test_tiled_input_and_mirrored_transposed_output():
    memory = make_random_memory()
    tiles = [memory[1][base : base + 256].reshape(4, 4, 16).copy() for base in (0, 256, 512, 768)]
    left, right = np.vstack([tiles[0][:1], tiles[2][:3]]), np.vstack([tiles[1][:3], tiles[3][:1]])
    ifm_registers = {"IFM_BASE1": 256, "IFM_BASE2": 512, "IFM_BASE3": 768, "IFM_WIDTH0_M1": 2}
    ifm_registers |= {"IFM_HEIGHT0_M1": 0, "IFM_HEIGHT1_M1": 2}
    copy = make_copy(0, 2048 + 192, (4, 4, 16), **ifm_registers, OFM_STRIDE_Y=16, OFM_STRIDE_X=-64)
    Stream(assemble_payload(copy)).run(memory)
    expected = np.hstack([left[:, :3], right[:, :1]]).transpose(1, 0, 2)[::-1]
    np.testing.assert_array_equal(memory[1][2048:2304].reshape(4, 4, 16), expected)


def test_strided_transfer():
    memory = make_random_memory()
    gather = make_dma(3, 2048, 5, source_region=1 | 1 << 9, DMA0_SIZE0=4, DMA0_SKIP0=2)
    Stream(assemble_payload(gather, accelerator="ethos-u65-256")).run(memory)
    np.testing.assert_array_equal(memory[1][2048:2068], memory[1][3:31].reshape(4, 7)[:, :5].ravel())


@pytest.fixture
def two_copies():
    return assemble_payload(
        make_copy(0, 1024, ACTIVATION_MIN=0),
        make_dma(0, 3072, 16),
        {"OP_DMA_WAIT": 0},
        make_copy(1024, 2048, (1, 4, 16)),
    )


def test_observer_receives_each_kernel(two_copies):
    memory, observed = make_random_memory(), []
    Stream(two_copies).run(memory, lambda _, ofm: observed.append(ofm))
    rectified = np.maximum(memory[1][:512].view(np.int8), 0).reshape(8, 4, 16)
    assert len(observed) == 2
    np.testing.assert_array_equal(observed[0], rectified, strict=True)
    np.testing.assert_array_equal(observed[1], rectified[:1], strict=True)


def test_disassembly(two_copies):
    listing = disassemble(two_copies)
    assert [entry.name for entry in listing] == ["max_pool", "dma", "dma_wait", "max_pool"]
    assert listing[0].fields["ofm"] == "8x4x16 int8 NHWC, zero point 0, in bytes 1024 to 1536 of region 1"
    assert listing[0].fields["clamp"] == "0 to 127"
    assert listing[1].fields["target"] == "bytes 3072 to 3088 of region 1"
    assert [(word.name, word.value) for word in listing[1].instructions[-2:]] == [
        ("NPU_SET_DMA0_LEN", 16),
        ("NPU_OP_DMA_START", 0),
    ]
