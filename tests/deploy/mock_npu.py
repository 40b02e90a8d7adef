"""Runs self-test firmware on QEMU, with a simulated NPU that has a PMU and may have a fault."""

import struct
from pathlib import Path
from unittest import mock

from tests.deploy.firmware import link_application
from tir_passes.hardware.accelerator import Region
from tvm_npu.deploy import qemu
from tvm_npu.simulator import Stream, estimate_performance
from tvm_npu.simulator.arithmetic import convolve
from tvm_npu.simulator.commands import Kernel, RoundingMode, list_operations

DIRECTORY = Path(__file__).parent
CACHE_LINE_BYTES = 32


class WrongRoundingStream(Stream):
    """Rounds once where the stream asks for TFLite's two roundings."""

    def __init__(self, payload):
        super().__init__(payload)
        for _, action in list_operations(self.commands):
            for kernel in action.members if isinstance(action, Kernel) else ():
                if kernel.output.rounding == RoundingMode.DOUBLE:
                    kernel.output = kernel.output._replace(rounding=RoundingMode.NATURAL)


class StaleCacheLineStream(Stream):
    """The CPU does not see the first line of the arena that the stream changes."""

    def run(self, memory, observer=None):
        arena, before = memory[Region.ARENA], memory[Region.ARENA].copy()
        super().run(memory, observer)
        start = (arena != before).argmax() // CACHE_LINE_BYTES * CACHE_LINE_BYTES
        arena[start : start + CACHE_LINE_BYTES] = before[start : start + CACHE_LINE_BYTES]


class UnreachableArenaStream(Stream):
    def run(self, memory, observer=None):
        super().run({region: data.copy() for region, data in memory.items()}, observer)


class FlippedWeightStream(Stream):
    """Inverts one bit of one decoded weight in the first layer."""

    def run(self, memory, observer=None):
        seen = []

        def convolve_flipped(kernel, memory, weights):
            seen.append(weights)
            if weights is seen[0]:
                weights = weights._replace(values=weights.values.copy())
                weights.values.flat[0] ^= 64
            return convolve(kernel, memory, weights)

        with mock.patch(f"{type(self._execute_kernel).__module__}.convolve", convolve_flipped):
            super().run(memory, observer)


def link_test_firmware(directory, main, system, *flags):
    sources = [*sorted(directory.glob("tvmgen_*.c")), DIRECTORY / "mock_pmu.c"]
    options = ["-I", DIRECTORY, "-Wl,--wrap=ethosu_invoke_v3", "-DTVMGEN_CUSTOM_REGION_CONFIG"]
    return link_application(
        directory, main, *sources, *options, f"-D{system.architecture.driver.product_macro}", *flags
    )


def run_test_firmware(image, system, stream_class=Stream, measure_cycles=None):
    """Return the exit status and the console output. By default, the PMU counts twice the estimated cycles."""
    payloads, execute_stream = [], qemu.QemuConnection._execute_stream

    def create_stream(payload):
        payloads.append(payload)
        return stream_class(payload)

    def execute_and_count(connection, architecture):
        connection._streams.clear()
        execute_stream(connection, architecture)
        cycles = (
            measure_cycles(payloads[-1]) if measure_cycles else 2 * estimate_performance(payloads[-1], system).cycles
        )
        connection.send_bytes(struct.pack("<I", cycles))

    with (
        mock.patch.object(qemu, "Stream", create_stream),
        mock.patch.object(qemu.QemuConnection, "_execute_stream", execute_and_count),
        qemu.launch_image(image) as connection,
    ):
        try:
            connection.serve_streams(system.architecture)
        except qemu.DeviceError:
            return 1, connection.read_output()
        return 0, connection.read_output()
