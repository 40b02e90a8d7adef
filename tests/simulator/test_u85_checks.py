"""Ethos-U85 on assembled streams: each check rejects a faulty stream and accepts its nearest valid one."""

import numpy as np
import pytest

from tests.simulator.streams import assemble_payload, make_dma, make_feature_map_registers, make_random_memory
from tvm_npu.simulator import ExpectedDataflow, Span, Stream, StreamError, disassemble

A, B, C, D = 0, 1024, 2048, 3072  # Each has space for the 512 bytes of the default shape.
MUL, ADD, SUB, ABS, SHR, LSR, DIV, XOR = 0, 1, 2, 6, 8, 10, 11, 35
MAX_POOL, AVERAGE, SUM, ARGMAX_Y = 0, 1, 3, 7
GLOBAL_SCALE, CHAINED, NO_STORAGE, NO_CLAMP = 1 << 8, 2 << 14, 3 << 14, 1 << 12
DMA_WAIT, KERNEL_WAIT = {"OP_DMA_WAIT": 0}, {"OP_KERNEL_WAIT": 0}
LOW, HIGH = -(2**31), 2**31 - 1


def make_scale(multiplier, shift, rounding=0):
    return multiplier | shift << 32 | rounding << 45


def make_kernel(operation, mode, addresses, shape=(8, 4, 16), element_bytes=1, **overrides):
    """Return a kernel for U85-256 in blocks of 2x4x16, with every register written. None omits a register."""
    registers = {}
    for name, address in addresses.items():
        registers |= {f"{name}_{field}": 0 for field in ("BASE1", "BASE2", "BASE3", "STRIDE_C", "ZERO_POINT")}
        registers |= make_feature_map_registers(name, address, shape, element_bytes) | {f"{name}_SCALE": 1}
    for axis, extent, block in zip(("HEIGHT", "WIDTH", "DEPTH"), shape, (2, 4, 16), strict=True):
        registers |= {f"OFM_{axis}_M1": extent - 1, f"OFM_BLK_{axis}_M1": block - 1}
    zeros = "IFM_UPSCALE IFM_BROADCAST IFM2_BROADCAST KERNEL_HEIGHT_M1 KERNEL_WIDTH_M1 KERNEL_STRIDE BLOCKDEP"
    registers |= dict.fromkeys([*zeros.split(), *(f"IFM_PAD_{side}" for side in ("TOP", "LEFT", "BOTTOM", "RIGHT"))], 0)
    registers |= {"IFM_DEPTH_M1": shape[2] - 1, "ACC_FORMAT": 1 << 8, "ACTIVATION_MIN": -128, "ACTIVATION_MAX": 127}
    registers["ACTIVATION"] = NO_CLAMP if element_bytes == 4 else 0
    registers["OFM_PRECISION"] |= GLOBAL_SCALE
    registers |= overrides
    return {name: value for name, value in registers.items() if value is not None} | {f"OP_{operation}": mode}


def make_pool(source, target, mode=SUM, **options):
    return make_kernel("POOL", mode, {"IFM": source, "OFM": target}, **options)


def make_elementwise(mode, a, b, target, **options):
    return make_kernel("ELEMENTWISE", mode, {"IFM": a, "IFM2": b, "OFM": target}, **options)


def make_chain_head(source, **options):
    return make_pool(source, 0, **{"OFM_PRECISION": 1 | GLOBAL_SCALE | CHAINED, "OFM_REGION": 0} | options)


def make_chain_tail(operand, target, mode=ADD, **options):
    return make_elementwise(mode, 0, operand, target, **{"IFM_PRECISION": 1 | CHAINED, "IFM_REGION": 0} | options)


def make_chain_link(buffer, mode=ABS):
    """Return a member that reads chain buffer `buffer` - 1 and writes `buffer`."""
    return make_chain_tail(A, 0, mode, IFM_REGION=buffer - 1, OFM_REGION=buffer, OFM_PRECISION=0x101 | CHAINED)


def make_transfer(source, target, length, **options):
    return make_dma(source, target, length, **{"DMA0_SIZE0": 1} | options)


def make_gather(**options):
    registers = {"DMA0_SIZE0": 2, "DMA0_SRC_STRIDE0": 8, "DMA0_DST_STRIDE0": 8, "DMA0_IDX_REGION": 1, "DMA0_IDX": D}
    return make_dma(A, B, 8, source_region=1 | 1 << 9 | 1 << 11, **registers | {"DMA0_IDX_MAX": 9} | options)


def run_commands(*commands, memory=None, **options):
    memory = memory or make_random_memory()
    Stream(assemble_payload(*commands, accelerator="ethos-u85-256"), **options).run(memory)
    return memory[1]


def assert_rejected(message, *commands, **options):
    with pytest.raises(StreamError, match=message):
        run_commands(*commands, **options)


def run_int32(mode, a, b, **options):
    memory = {1: np.array([*a, *b, *a], np.int32).view(np.uint8)}
    kernel = make_elementwise(mode, 0, 4 * len(a), 8 * len(a), shape=(1, 1, len(a)), element_bytes=4, **options)
    return run_commands(kernel, memory=memory).view(np.int32)[2 * len(a) :].tolist()


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        (0, [-2, -1, -1, 1, 2, 2]),
        (1, [-1, -1, 0, 1, 1, 2]),
        (2, [-1, -1, 0, 1, 2, 2]),
        (3, [-2, -1, -1, 1, 1, 2]),
        (4, [-1, -1, 0, 0, 1, 1]),
        (5, [-2, -2, -1, 0, 1, 1]),
    ],
)
def test_rounding_modes(rounding, expected):
    quarters = [-6, -5, -2, 2, 5, 6]
    assert run_int32(MUL, quarters, [2**30] * 6, OFM_SCALE=make_scale(1, 32, rounding)) == expected


def test_32bit_results_wrap():
    assert run_int32(ADD, [HIGH, LOW], [1, -1]) == [LOW, HIGH]
    assert run_int32(LSR, [-1, 8], [28, 2]) == [15, 2]
    assert run_int32(XOR, [-1, 6], [5, 3]) == [-6, 5]


def test_division_rounds_towards_zero():
    assert run_int32(DIV, [7, -7, 7, -7], [2, 2, -2, -2]) == [3, -3, -3, 3]
    with pytest.raises(StreamError, match="divides by zero"):
        run_int32(DIV, [1], [0])


def test_argmax_takes_first_of_ties():
    values = np.array([[1, 5], [4, 5], [4, 2]], np.int8)
    memory = {1: np.concatenate([values.ravel(), np.zeros(10, np.int8)]).view(np.uint8)}
    registers = {"OFM_PRECISION": 0x105, "OFM_HEIGHT_M1": 0, "KERNEL_HEIGHT_M1": 2, "ACTIVATION": NO_CLAMP}
    kernel = make_pool(0, 8, ARGMAX_Y, shape=(3, 1, 2), OFM_SCALE=make_scale(1, 16, 5), **registers)
    assert run_commands(kernel, memory=memory).view(np.int32)[2:].tolist() == [1, 0]


def test_3d_transfer_has_strides_on_both_ends():
    strides = {"DMA0_SRC_STRIDE0": 7, "DMA0_SRC_STRIDE1": 35, "DMA0_DST_STRIDE0": 10, "DMA0_DST_STRIDE1": 5}
    data = run_commands(make_dma(3, C, 5, source_region=1 | 2 << 9, DMA0_SIZE0=4, DMA0_SIZE1=2, **strides))
    expected = data[3:73].reshape(2, 5, 7)[:, :4, :5].transpose(1, 0, 2)
    np.testing.assert_array_equal(data[C : C + 40], expected.ravel())


def test_indices_are_checked_and_raced():
    memory = make_random_memory()
    memory[1][D : D + 8].view(np.int32)[:] = 9, 2
    data = run_commands(make_gather(), memory=memory)
    np.testing.assert_array_equal(data[B : B + 16], data[:80].reshape(10, 8)[[9, 2]].ravel())
    assert_rejected("indices from 2 to 9, but DMA0_IDX_MAX is 8", make_gather(DMA0_IDX_MAX=8), memory=memory)
    assert_rejected("KERNEL_WAIT is missing", make_pool(C, D), make_gather())
    assert_rejected("unwritten data as its indices", make_gather(), defined={Span(1, A, B): "rows"})


def test_chain_is_one_command_and_writes_only_its_last_output():
    commands = make_chain_head(A), make_chain_link(1), make_chain_tail(B, C, SUB, IFM_REGION=1)
    before, after = make_random_memory()[1].view(np.int8), run_commands(*commands).view(np.int8)
    before[C : C + 512] = (np.abs(before[:512].astype(int)).clip(max=127) - before[B : B + 512]).clip(-128, 127)
    np.testing.assert_array_equal(after, before)
    [listing] = disassemble(assemble_payload(*commands, accelerator="ethos-u85-256"))
    assert listing.fields["ofm"].startswith("chain buffer 0") and listing.fields["chained 2"].startswith("sub (")


def test_chain_operand_has_expected_dataflow():
    commands, defined = (make_chain_head(A), make_chain_tail(B, C)), {Span(1, A, B): "x", Span(1, B, C): "y"}
    run_commands(*commands, defined=defined, dataflows=[ExpectedDataflow(ifm={"x"}, ifm2={"y"})])
    assert_rejected("finds 'y'", *commands, defined=defined, dataflows=[ExpectedDataflow(ifm={"x"}, ifm2={"x"})])


def test_chain_hazards():
    head, tail, transfer = make_chain_head(A), make_chain_tail(B, C), make_transfer(D, B, 16)
    run_commands(transfer, head, DMA_WAIT, tail)
    assert_rejected("DMA_WAIT is missing", transfer, head, tail)
    assert_rejected("DMA_WAIT is missing", make_transfer(D, A, 16), head, DMA_WAIT, tail)
    assert_rejected("KERNEL_WAIT is missing", head, tail, make_pool(A, D + 512), make_transfer(D, A, 16))
    run_commands(head, make_chain_tail(B, B))
    window = make_chain_head(A, KERNEL_HEIGHT_M1=1, IFM_PAD_BOTTOM=1)
    assert_rejected("its own input", window, make_chain_tail(B, A))


def test_blockdep_covers_chain_operands():
    """The operand's first block is the first of the four that the previous kernel writes."""
    run_commands(make_pool(D, B), make_chain_head(A, BLOCKDEP=3), make_chain_tail(B, C, BLOCKDEP=3))
    assert_rejected("3 is safe", make_pool(D, B), make_chain_head(A, BLOCKDEP=4), make_chain_tail(B, C, BLOCKDEP=4))


def test_blockdep_is_zero_after_reversal():
    reversal = make_pool(A, B, OFM_PRECISION=1 | GLOBAL_SCALE | 1 << 9)
    run_commands(reversal, make_pool(A, C, BLOCKDEP=7))
    assert_rejected("0 is safe", reversal, make_pool(B, C, BLOCKDEP=1))


def test_four_transfers_can_be_outstanding():
    first, last = make_transfer(A, B, 16), make_transfer(B, C, 16)
    others = [make_transfer(A, D + 16 * index, 16) for index in range(3)]
    run_commands(first, *others, last)
    assert_rejected("DMA_WAIT is missing", first, *others[:2], last)


def test_chain_invalidates_registers():
    head, tail, stale = make_chain_head(A), make_chain_tail(B, C), make_pool(A, D, IFM_BASE1=None)
    run_commands(make_pool(A, B), stale)
    assert_rejected("IFM_BASE1.*around a chain", head, tail, stale)
    assert_rejected("IFM_BASE1.*around a chain", make_pool(A, B), make_chain_head(A, IFM_BASE1=None), tail)
    assert_rejected("IFM_ZERO_POINT", head, make_chain_tail(B, C, IFM_ZERO_POINT=None))


@pytest.mark.parametrize(
    ("commands", "message"),
    [
        ([make_pool(A, B, IFM_UPSCALE=None)], "IFM_UPSCALE, which the stream has not written"),
        ([make_pool(A, B, IFM_UPSCALE=1)], "upscales its input"),
        ([make_pool(A, B + 448, OFM_STRIDE_Y=-64)], "negative OFM strides"),
        ([make_pool(A, B, IFM_PRECISION=1 | 1 << 14)], "undefined IFM storage 1"),
        ([make_pool(A, B, IFM_DEPTH_M1=7)], "IFM depth 8 and OFM depth 16"),
        ([make_pool(A, B, OFM_SCALE=1 << 31)], "exceeds 31 bits"),
        ([make_pool(A, B, OFM_ZERO_POINT=200)], "zero point 200"),
        ([make_pool(A, C, element_bytes=2, IFM_ZERO_POINT=1, ACC_FORMAT=3 << 8)], "zero point 1 for its int16 IFM"),
        ([make_pool(A, C, element_bytes=4)], "32-bit input"),
        ([make_pool(A, B, AVERAGE)], "not NATURAL"),
        ([make_pool(A, B, AVERAGE, KERNEL_WIDTH_M1=8, IFM_PAD_RIGHT=8)], "limit is 8x8"),
        ([make_pool(A, B, ACC_FORMAT=3 << 8)], r"micro-block \(2, 2, 8\)"),
        ([make_pool(A, B, ACC_FORMAT=5 << 8)], "4x4 micro-block"),
        ([make_pool(A, B, OFM_BLK_WIDTH_M1=2)], "not a multiple"),
        ([make_pool(A, B, OFM_BLK_HEIGHT_M1=64)], "does not fit"),
        ([make_pool(A, B, BLOCKDEP=8)], "limit is 7"),
        ([make_pool(A, B, ACTIVATION=8)], "LUT of int16 and an OFM of int8"),
        ([make_pool(A, B, ACTIVATION=4)], "unwritten data as its table"),
        ([make_pool(A, B, ACC_FORMAT=0x110)], "did not keep any"),
        ([make_pool(A, B, ACC_FORMAT=0x140, OFM_PRECISION=0x101 | NO_STORAGE)], "more than its block"),
        ([make_pool(A, B, ACC_FORMAT=0x140)], "only one of"),
        ([make_pool(A, A, OFM_PRECISION=0x101 | 1 << 9)], "its own input"),
        ([make_pool(A, B, OFM_PRECISION=0x101 | 3 << 9, OFM_BLK_DEPTH_M1=31)], "reverses its channels"),
        ([make_elementwise(ADD, A, B, C, OFM_PRECISION=0x101 | 1 << 9)], "reverses its OFM"),
        ([make_elementwise(ADD, A, B, C, OFM_PRECISION=0x101 | 1 << 11)], "axis order"),
        ([make_elementwise(MUL, A, B, C, IFM_SCALE=3)], "scales its int8 inputs"),
        ([make_elementwise(SHR, A, B, C, OFM_SCALE=3)], "output scale"),
        ([make_elementwise(ADD, A, B, C, IFM2_BROADCAST=8)], "a scalar needs"),
        ([make_chain_head(A)], "interrupts a chain"),
        ([make_chain_head(A), KERNEL_WAIT, make_chain_tail(B, C)], "interrupts a chain"),
        ([make_chain_tail(B, C)], "previous kernel wrote"),
        ([make_chain_head(A), make_chain_tail(B, C, IFM_REGION=1)], "previous kernel wrote"),
        ([make_chain_head(A), make_chain_tail(B, C, OFM_BLK_HEIGHT_M1=3)], "but its chain has"),
        ([make_chain_head(A), *map(make_chain_link, (1, 2, 3)), make_chain_tail(B, C, IFM_REGION=3)], "buffer 3"),
        (
            [make_chain_head(A), make_chain_link(1, ADD), make_chain_link(2, ADD), make_chain_tail(B, C, IFM_REGION=2)],
            "4 inputs",
        ),
        ([make_transfer(A, B, 16, DMA0_SIZE0=0)], "no bytes"),
        ([make_transfer(A, 8, 16, target_region=0x103)], "aligned to 16"),
        ([make_transfer(A, 2048, 16, target_region=0x103)], "out of bounds"),
        ([{"OP_BRANCH": 0}], "control flow"),
    ],
)
def test_invalid_commands_are_rejected(commands, message):
    assert_rejected(message, *commands)
