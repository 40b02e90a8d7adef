import pytest

from tests.simulator import networks
from tests.simulator import test_u85_checks as u85
from tests.simulator.streams import assemble_payload, build_vela_network, compile_with_vela, make_copy, make_dma
from tir_passes.hardware.system import load_system
from tir_passes.hardware.u55.config import CONFIGS
from tvm_npu.simulator import RawNetwork, StreamError, estimate_performance

SYSTEM = load_system("ethos-u55-128")
KERNEL, TRANSFER = make_copy(0, 8192, (64, 4, 16)), make_dma(0, 16384, 1024, source_region=0)


@pytest.fixture
def yardstick(corpus, monkeypatch):
    """Return an independent stream estimator that calls Vela's performance model."""
    monkeypatch.syspath_prepend(corpus.parent / "yardstick")
    return pytest.importorskip("yardstick")


@pytest.mark.parametrize("accelerator", CONFIGS)
def test_estimate_matches_vela_performance_model(yardstick, corpus, tmp_path, accelerator):
    system = load_system(accelerator)
    for model, optimise, overhead in [
        ((corpus / "models" / "vww_96_int8.tflite").read_bytes(), "Performance", 64),
        ((corpus / "models" / "resnet8_16x8.tflite").read_bytes(), "Size", 256),
        (networks.build_model(networks.build_data_movement), "Performance", 0),
    ]:
        path = compile_with_vela(model, tmp_path, accelerator, optimise)
        image = yardstick.Image.load(path)
        expected = yardstick.measure(image, system.system_config, system.memory_mode, kernel_overhead=overhead)
        actual = estimate_performance(RawNetwork.load(path).payload, system, overhead)
        assert actual.cycles == expected["cycles"]
        stall_cycles = sum(entry.stall_cycles for entry in actual.trace)
        assert stall_cycles == pytest.approx(expected["cycle_breakdown"]["waiting"], abs=len(actual.trace) / 2)


def test_transfer_overlaps_kernel_unless_awaited():
    kernel_only, overlapped = (
        estimate_performance(assemble_payload(KERNEL), SYSTEM),
        estimate_performance(assemble_payload(KERNEL, TRANSFER), SYSTEM),
    )
    serialized = estimate_performance(assemble_payload(TRANSFER, {"OP_DMA_WAIT": 0}, KERNEL), SYSTEM)
    assert kernel_only.cycles == overlapped.cycles < serialized.cycles
    transfer, wait, kernel = serialized.trace
    assert (transfer.bottleneck, wait.end) == ("OffChipFlash", transfer.end)
    assert kernel.start > transfer.end and kernel.stall_cycles > transfer.end - transfer.start


def test_trace_charges_duration_of_each_kernel():
    """The second kernel has four times the rows, and the transfer runs beside it."""
    trace = estimate_performance(assemble_payload(KERNEL, make_copy(0, 32768, (256, 4, 16)), TRANSFER), SYSTEM).trace
    small, large, transfer = trace
    assert [entry.name for entry in trace] == ["max_pool", "max_pool", "dma"]
    assert large.end - large.start == pytest.approx(4 * (small.end - small.start), rel=0.1)
    assert (small.cycles, large.cycles) == (small.end, large.end - small.end)
    assert transfer.cycles == transfer.stall_cycles < 0.1 * large.cycles


def test_trace_charges_trailing_transfer_for_its_tail():
    estimate = estimate_performance(assemble_payload(KERNEL, {"OP_KERNEL_WAIT": 0}, TRANSFER), SYSTEM)
    kernel, wait, transfer = estimate.trace
    assert (wait.cycles, transfer.end) == (0, estimate.cycles)
    assert transfer.cycles == transfer.end - kernel.end > 1024 / SYSTEM.constants.bytes_per_cycle


def test_region_extents():
    assert estimate_performance(assemble_payload(KERNEL, TRANSFER), SYSTEM).region_extents == {0: 1024, 1: 16384 + 1024}


def test_overhead_applies_per_kernel():
    payload = assemble_payload(KERNEL, KERNEL, KERNEL)
    assert estimate_performance(payload, SYSTEM, 1064).cycles - estimate_performance(
        payload, SYSTEM
    ).cycles == pytest.approx(3000, rel=0.05)


def test_accelerator_mismatch_is_rejected():
    with pytest.raises(StreamError, match="for ethos-u55-128, not ethos-u55-256"):
        estimate_performance(assemble_payload(KERNEL), load_system("ethos-u55-256"))


@pytest.mark.parametrize(
    ("name", "mac_count", "system_config", "published_cycles", "tolerance"),
    [
        ("micronet_kws_m", 256, "DRAM_Low", 198_564, 0.1),
        ("micronet_kws_m", 512, "DRAM_Mid", 113_986, 0.1),
        ("rnnoise", 256, "DRAM_Low", 35_206, 0.1),
        ("rnnoise", 512, "DRAM_Mid", 54_330, 0.25),
    ],
)
def test_u85_estimate_is_near_published_cycles(corpus, name, mac_count, system_config, published_cycles, tolerance):
    """The counts are from Arm's Corstone-320 FVP, for the streams of Vela 5.0. Those of 5.3 are similar."""
    accelerator, system = f"ethos-u85-{mac_count}", (f"Ethos_U85_SYS_{system_config}", "Dedicated_Sram_384KB")
    network = build_vela_network((corpus / "models" / f"{name}.tflite").read_bytes(), accelerator, system=system)
    estimate = estimate_performance(network.payload, load_system(accelerator, None, *system))
    assert estimate.cycles == pytest.approx(published_cycles, rel=tolerance)


def test_u85_chain_saves_cycles_and_is_one_trace_entry():
    system = load_system("ethos-u85-256", None, "Ethos_U85_SYS_DRAM_High", "Sram_Only")
    chained, separate = (
        estimate_performance(assemble_payload(*commands, accelerator="ethos-u85-256"), system)
        for commands in (
            (u85.make_chain_head(u85.A), u85.make_chain_tail(u85.B, u85.C)),
            (u85.make_pool(u85.A, u85.D), u85.make_elementwise(u85.ADD, u85.D, u85.B, u85.C)),
        )
    )
    assert (len(chained.trace), len(separate.trace)) == (1, 2)
    assert 2 * 512 * 0.25 < chained.cycles < separate.cycles  # Each member takes 0.25 cycles per element.
    assert chained.region_extents == {1: u85.C + 512}
