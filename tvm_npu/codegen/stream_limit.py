"""The limit on the size of a command stream, which all Ethos-U NPUs share."""

from tir_passes.support.errors import Refusal

MAX_STREAM_BYTES = 1 << 24
STREAM_TOO_LONG_MESSAGE = (
    f"A command stream exceeds the NPU's limit of {MAX_STREAM_BYTES >> 20} MiB. "
    "Allow more SRAM, which needs fewer stripes, or split the model."
)


def check_stream_size(byte_count: int) -> None:
    if byte_count >= MAX_STREAM_BYTES:
        raise Refusal(STREAM_TOO_LONG_MESSAGE)
