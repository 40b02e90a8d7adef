"""Each check rejects an invalid stream, and accepts the most similar valid stream."""

import pytest

from tests.simulator.streams import assemble_payload, make_copy, make_dma, make_elementwise, make_random_memory
from tvm_npu.simulator import ExpectedDataflow, Span, Stream, StreamError

A, B, C, D = 0, 1024, 2048, 3072  # Addresses for the 512 bytes that `make_copy` moves.
SHRAM = 0x103
NHCWB16_PRECISION = 1 | 1 << 6
U65 = "ethos-u65-256"


def make_kernel_wait(outstanding=0):
    return {"OP_KERNEL_WAIT": outstanding}


def make_dma_wait(outstanding=0):
    return {"OP_DMA_WAIT": outstanding}


def run_commands(*commands, accelerator="ethos-u55-128", **options):
    Stream(assemble_payload(*commands, accelerator=accelerator), **options).run(make_random_memory())


def assert_rejected(message, *commands, **options):
    with pytest.raises(StreamError, match=message):
        run_commands(*commands, **options)


def test_out_of_bounds_access_is_rejected():
    run_commands(make_copy(A, 4096 - 512))
    assert_rejected("out of bounds.*3585 to 4097 of region 1", make_copy(A, 4096 - 511))
    assert_rejected("out of bounds.*region 5", make_copy(A, B, IFM_REGION=5))
    assert_rejected("out of bounds.*bytes -64", make_copy(B, 384, OFM_STRIDE_Y=-64))
    assert_rejected("out of bounds.*SHRAM", make_dma(A, 24 * 1024 - 16, 32, target_region=SHRAM))


def test_constants_are_read_only():
    run_commands(make_copy(A, B, IFM_REGION=0))
    assert_rejected("writes to the constants", make_copy(A, B, OFM_REGION=0))
    assert_rejected("writes to the constants", make_dma(A, B, 16, target_region=0))


def test_self_overlapping_output_is_rejected():
    run_commands(make_copy(A, B, (2, 3, 16), OFM_STRIDE_Y=48, OFM_STRIDE_X=32))
    assert_rejected("twice", make_copy(A, B, OFM_STRIDE_Y=48))
    assert_rejected("twice", make_copy(A, B, OFM_HEIGHT0_M1=3, OFM_BASE2=B + 255))


def test_uninitialized_read_is_rejected():
    defined = {Span(1, A, A + 512): "input"}
    run_commands(make_copy(A, B), make_copy(B, C), defined=defined)
    assert_rejected(
        r"Command 1 \(max_pool\) reads unwritten data", make_copy(A, B), make_copy(B + 1, C), defined=defined
    )
    assert_rejected("reads unwritten data as its source", make_dma(A, B, 528), defined=defined)


def test_brick_padding_channels_are_undefined():
    partial_brick = make_copy(A, B, (8, 4, 5), OFM_PRECISION=NHCWB16_PRECISION, OFM_STRIDE_Y=64)
    run_commands(partial_brick, make_copy(B, C, (8, 4, 5), IFM_PRECISION=NHCWB16_PRECISION, IFM_STRIDE_Y=64))
    assert_rejected("spare channels", partial_brick, make_copy(B, C))


def test_read_of_overwritten_data_is_rejected():
    defined = {Span(1, A, A + 512): "x"}
    dataflows = [ExpectedDataflow("y", ifm={"x"}), ExpectedDataflow("z", ifm={"x"}), ExpectedDataflow("w", ifm={"y"})]
    run_commands(make_copy(A, B), make_copy(A, B + 512), make_copy(B, D), defined=defined, dataflows=dataflows)
    clobbering = make_copy(A, B), make_copy(A, B + 511), make_copy(B, D)
    assert_rejected(
        "overwritten data.*finds 'z', written by command 1", *clobbering, defined=defined, dataflows=dataflows
    )
    assert_rejected("3 kernels and transfers, but 2", *clobbering, dataflows=dataflows[:2])


@pytest.mark.parametrize("transfer", [make_dma(B, C, 16), make_dma(C, A, 16), make_dma(C, B, 16)])
def test_waits_between_kernels_and_transfers(transfer):
    assert_rejected("KERNEL_WAIT is missing", make_copy(A, B), transfer)
    run_commands(make_copy(A, B), make_kernel_wait(), transfer)
    assert_rejected("DMA_WAIT is missing", transfer, make_copy(A, B))
    run_commands(transfer, make_dma_wait(), make_copy(A, B))


def test_kernel_queue_depth_is_two():
    first, other, transfer = make_copy(A, B), make_copy(A, C), make_dma(B, D, 16)
    assert_rejected("races with command 0", first, other, transfer)
    run_commands(first, other, make_kernel_wait(1), transfer)
    run_commands(first, other, other, transfer)


def test_dma_queue_depth_is_two_only_on_u65():
    first, second = make_dma(A, B, 16), make_dma(B, C, 16)
    run_commands(first, second)
    assert_rejected("DMA_WAIT is missing", first, second, accelerator=U65)
    run_commands(first, make_dma_wait(), second, accelerator=U65)
    run_commands(first, make_dma(A, D, 16), second, accelerator=U65)


def test_race_detection_uses_exact_addresses():
    strided = make_copy(A, B, OFM_STRIDE_Y=128)
    run_commands(strided, make_dma(C, B + 64, 64))
    assert_rejected("KERNEL_WAIT", strided, make_dma(C, B + 64, 80))


@pytest.mark.parametrize(("first_row", "safe"), [(0, 3), (2, 2), (4, 1), (6, 0)])
def test_block_dependency(first_row, safe):
    """The second kernel first reads the block that the first writes `safe` blocks before its last."""
    run_commands(make_copy(A, B), make_copy(B + 64 * first_row, C, (2, 4, 16), BLOCKDEP=safe))
    assert_rejected(
        f"BLOCKDEP {safe + 1}", make_copy(A, B), make_copy(B + 64 * first_row, C, (2, 4, 16), BLOCKDEP=safe + 1)
    )


def test_block_dependency_counts_later_jobs():
    run_commands(make_copy(A, B), make_copy(B, C, BLOCKDEP=3))
    assert_rejected(
        "BLOCKDEP 3.*2 is safe",
        make_copy(A, B),
        make_copy(B, C, (4, 4, 16), BLOCKDEP=3, IFM_HEIGHT0_M1=1, IFM_BASE2=B + 256),
    )


def test_only_elementwise_overlap_of_input_and_output_is_allowed():
    run_commands(make_copy(A, A))
    run_commands(make_copy(A, A + 16, IFM_STRIDE_X=32, OFM_STRIDE_X=32, IFM_STRIDE_Y=128, OFM_STRIDE_Y=128))
    assert_rejected("its own input", make_copy(A + 64, A))
    assert_rejected("its own input", make_copy(A, A, KERNEL_HEIGHT_M1=1, IFM_PAD_BOTTOM=1))
    assert_rejected("its own input", make_elementwise(1, A, B, B, (2, 4, 16), IFM2_BROADCAST=1))
    assert_rejected("its own source", make_dma(A, A + 16, 32))


@pytest.mark.parametrize(
    ("accelerator", "address"), [("ethos-u55-32", 14), ("ethos-u55-64", 14), ("ethos-u55-128", 22)]
)
def test_kernels_clobber_luts_without_reserved_banks(accelerator, address):
    load, lookup = (
        (make_dma(D, address * 1024, 256, target_region=SHRAM), make_dma_wait()),
        make_copy(A, B, ACTIVATION=16),
    )
    run_commands(*load, lookup, lookup, accelerator=accelerator)
    assert_rejected("unwritten data as its table", lookup, accelerator=accelerator)
    if accelerator == "ethos-u55-128":
        run_commands(*load, make_copy(A, C), lookup, make_copy(A, C, BLOCKDEP=3), accelerator=accelerator)
    else:
        assert_rejected("table.*a kernel's buffers", *load, make_copy(A, C), lookup, accelerator=accelerator)
        assert_rejected("KERNEL_WAIT", make_copy(A, C), *load, accelerator=accelerator)
        assert_rejected("BLOCKDEP 1", *load, lookup, make_copy(A, C, BLOCKDEP=1), accelerator=accelerator)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (make_copy(A, B, OFM_BLK_DEPTH_M1=11), "not a multiple"),
        (make_copy(A, B, OFM_BLK_HEIGHT_M1=31, OFM_BLK_WIDTH_M1=63), "does not fit"),
        (make_copy(A, B, IFM_IB_END=4), "divides SHRAM"),
        (make_copy(A, B, AB_START=16), "divides SHRAM"),
        (make_elementwise(1, A, B, C, (2, 4, 16), IFM2_IB_START=6), "divides SHRAM"),
        (make_copy(A, B + 8, OFM_PRECISION=NHCWB16_PRECISION), "misaligned OFM"),
        (make_copy(A + 1, C, element_bytes=2), "misaligned IFM"),
        (make_dma(A, B + 8, 16), "not aligned"),
        (make_dma(A, B, 24), "not aligned"),
        (make_dma(A, B, 0), "no bytes"),
        (make_dma(A, B, 16, source_region=1 | 1 << 9, DMA0_SIZE0=2), "2D or 3D"),
        (make_copy(A, C, KERNEL_STRIDE=1 | 1 << 6), r"stride \(1, 4\)"),
        (make_copy(A, B, mode=1, KERNEL_WIDTH_M1=8, IFM_PAD_LEFT=4, IFM_PAD_RIGHT=4), "pads a 1x9 average"),
        (make_copy(A, B, mode=1), "lacks an output scale"),
        (make_copy(A, B, mode=1, IFM_PAD_TOP=1, OFM_PRECISION=0x101, OFM_SCALE=3), "output scale.*not defined"),
        (make_copy(A, B, IFM_PAD_TOP=8), "nothing but padding"),
        (make_copy(A, C, element_bytes=4), "32-bit input"),
        (make_copy(A, B, mode=7), "undefined mode 7"),
        (make_copy(A, B, IFM_PRECISION=13), "undefined input precision"),
        (make_copy(A, B, ACTIVATION_MIN=5, ACTIVATION_MAX=4), "empty range"),
        (make_copy(A, C, element_bytes=2, ACTIVATION=17), "beyond SHRAM"),
        (make_elementwise(1, A, B, C, (2, 4, 16), scale=(3, 0)), "scales a 32-bit sum"),
        (make_elementwise(0, A, B, C, (2, 4, 16), scale=(1, 64)), "shifts its output by 64"),
        (make_elementwise(8, A, B, C, (2, 4, 16)), "shifts by"),
    ],
)
def test_fields_out_of_range(command, message):
    assert_rejected(message, command)


def test_malformed_payloads():
    payload = assemble_payload(make_copy(A, B))
    for malformed, message in [
        (b"", "not an Ethos-U driver payload"),
        (payload[:4], "lacks a configuration"),
        (payload[:-4], "truncated"),
        (payload[:-4] + payload[-8:-4], "no STOP"),
        (payload[:-4] + b"\xff\x3f\0\0", "unknown command 0x3fff"),
        (payload[:11] + b"\x30" + payload[12:], "no Ethos-U55, U65 or U85"),
    ]:
        with pytest.raises(StreamError, match=message):
            Stream(malformed)
