"""An emulated Cortex-M55 without an NPU: a stub driver forwards each command stream to the simulator."""

import contextlib
import os
import re
import shutil
import struct
import subprocess
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from tir_passes.hardware.accelerator import Region
from tir_passes.hardware.architecture import Architecture
from tir_passes.support.errors import Refusal
from tvm_npu.simulator import Stream, StreamError

COMPILER, EMULATOR = "arm-none-eabi-gcc", "qemu-system-arm"
COMPILERS = ("gcc", "clang")
DEFAULT_COMPILER = COMPILERS[0]
MIN_CLANG_VERSION = 18  # Older versions are untested.
CPU_FLAGS = ("-mcpu=cortex-m55", "-mthumb", "-mfloat-abi=hard")
INSTRUCTIONS_PER_TICK = 31.25  # SysTick runs at 32 MHz, and QEMU executes one instruction per nanosecond.
_EMULATOR_OPTIONS = (
    "-M mps3-an547 -display none -monitor none -serial null -nic none -icount shift=0,sleep=off -semihosting"
)
_STREAM_MESSAGE = 1  # The message type with which the stub driver sends a command stream.
_MESSAGE_TIMEOUT_SECONDS = 1800  # Kill the emulator if it sends no message for this long.


class DeviceError(StreamError):
    """The firmware crashed or violated the contract of its API."""


def find_missing_packages() -> list[str]:
    """Return the Debian packages that QEMU runs require and that are not installed."""
    missing = [] if shutil.which(EMULATOR) else ["qemu-system-arm"]
    if not shutil.which(COMPILER):
        return ["gcc-arm-none-eabi", "libnewlib-arm-none-eabi", *missing]
    return missing if _find_c_library().is_absolute() else ["libnewlib-arm-none-eabi", *missing]


def find_clang() -> str | None:
    """Return the first `clang` or `clang-NN` on PATH whose major version is at least MIN_CLANG_VERSION."""
    for directory in os.get_exec_path():
        for path in sorted(Path(directory).glob("clang*")):
            if re.fullmatch(r"clang(-\d+)?", path.name) and shutil.which(path):
                version = subprocess.run([path, "-dumpversion"], capture_output=True, text=True).stdout
                if (major := re.match(r"\d+", version)) and int(major[0]) >= MIN_CLANG_VERSION:
                    return str(path.absolute())
    return None


def get_compiler_command(compiler: str) -> list[str]:
    """Return the command prefix that compiles C for the Cortex-M55. Clang uses the C library of GCC's toolchain."""
    if compiler == "gcc":
        return [COMPILER, *CPU_FLAGS]
    if not (clang := find_clang()):
        raise Refusal(
            f"--compiler clang needs clang or clang-NN, version {MIN_CLANG_VERSION} or later, on PATH.\n"
            "On Debian or Ubuntu: sudo apt-get install clang-19"
        )
    sysroot = _find_c_library().parents[1]
    return [clang, "--target=arm-none-eabi", f"--sysroot={sysroot}", "-fshort-enums", *CPU_FLAGS]


def _find_c_library() -> Path:
    """Return the path of GCC's libc.a, which is relative if the library is not installed."""
    return Path(subprocess.run([COMPILER, "-print-file-name=libc.a"], capture_output=True, text=True).stdout.strip())


def require_tools() -> None:
    if os.name != "posix":
        raise Refusal("Running on QEMU needs Linux or macOS. On Windows, use WSL.")
    if missing := find_missing_packages():
        raise Refusal(
            f"Running on QEMU needs {COMPILER} with its C library, and {EMULATOR}.\n"
            f"On Debian or Ubuntu: sudo apt-get install {' '.join(missing)}"
        )


def compile_firmware(arguments: Sequence[str], directory: Path, compiler: str = DEFAULT_COMPILER) -> None:
    command = [*get_compiler_command(compiler), *arguments]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if process.returncode:
        raise Refusal(f"{command[0]} failed. {COMPILER} must be version 10 or later.\n{process.stderr.strip()[-2000:]}")


class QemuConnection:
    """The host side of the pipes to the running firmware."""

    def __init__(self, process: subprocess.Popen[bytes], incoming: IO[bytes], outgoing: IO[bytes], log: Path) -> None:
        self._process, self._incoming, self._outgoing, self._log = process, incoming, outgoing, log
        self._streams: dict[bytes, Stream] = {}

    def send_bytes(self, data: bytes) -> None:
        try:
            self._outgoing.write(data)
            self._outgoing.flush()
        except BrokenPipeError:
            raise self._make_exit_error() from None

    def receive_bytes(self, size: int) -> bytes:
        data = self._incoming.read(size)
        if len(data) < size:
            raise self._make_exit_error()
        return data

    def receive_struct(self, struct_format: str) -> tuple[int, ...]:
        return struct.unpack(struct_format, self.receive_bytes(struct.calcsize(struct_format)))

    def serve_streams(self, architecture: Architecture) -> int | None:
        """Simulate streams until another message type arrives and return it, or None on exit status 0."""
        while True:
            watchdog = threading.Timer(_MESSAGE_TIMEOUT_SECONDS, self._process.kill)
            watchdog.start()
            try:
                message_type = int.from_bytes(self._incoming.read(4), "little")
            finally:
                watchdog.cancel()
            if not message_type and self._process.wait():
                raise self._make_exit_error()
            if message_type != _STREAM_MESSAGE:
                return message_type or None
            self._execute_stream(architecture)

    def read_output(self) -> str:
        """Return the console output of the firmware."""
        lines = self._log.read_text(errors="replace").splitlines()
        return "\n".join(line for line in lines if not line.startswith(f"{EMULATOR}: warning:"))

    def _execute_stream(self, architecture: Architecture) -> None:
        payload_size, region_count = self.receive_struct("<2I")
        payload = self.receive_bytes(payload_size)
        regions = [np.frombuffer(self.receive_bytes(*self.receive_struct("<I")), np.uint8) for _ in range(region_count)]
        memory = {region: data if region == Region.CONSTANTS else data.copy() for region, data in enumerate(regions)}
        if payload not in self._streams:
            self._streams[payload] = Stream(payload)
        stream = self._streams[payload]
        if stream.architecture is not architecture:
            self.send_bytes(struct.pack("<i", -1))
            return
        stream.run(memory)
        self.send_bytes(
            b"".join([struct.pack("<i", 0), *(memory[region].tobytes() for region in range(1, region_count))])
        )

    def _make_exit_error(self) -> DeviceError:
        status = self._process.wait()
        return DeviceError(f"The firmware stopped with status {status}: {self.read_output() or 'no console output'}")


@contextlib.contextmanager
def launch_image(image: Path) -> Iterator[QemuConnection]:
    """Boot `image` in QEMU. The firmware opens its pipes by name in the directory of `image`."""
    (incoming, to_host), (from_host, outgoing) = os.pipe(), os.pipe()
    with contextlib.ExitStack() as cleanup:
        reader, writer = cleanup.enter_context(os.fdopen(incoming, "rb")), os.fdopen(outgoing, "wb")
        cleanup.enter_context(contextlib.suppress(BrokenPipeError))
        cleanup.enter_context(writer)
        log = image.with_suffix(".log")
        with log.open("wb") as output, os.fdopen(to_host, "wb"), os.fdopen(from_host, "rb"):
            for name, descriptor in {"to_host": to_host, "from_host": from_host}.items():
                image.with_name(name).symlink_to(f"/dev/fd/{descriptor}")
                cleanup.callback(image.with_name(name).unlink)
            process = subprocess.Popen(
                [EMULATOR, *_EMULATOR_OPTIONS.split(), "-kernel", image.name],
                cwd=image.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=(to_host, from_host),
            )
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        yield QemuConnection(process, reader, writer, log)
