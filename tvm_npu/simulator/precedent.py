"""Hardware behaviour that Vela's streams do not exercise, and that this compiler therefore must not emit."""

import itertools
from collections.abc import Iterator, Sequence

from tvm_npu.simulator.commands import Command, Kernel, StreamError, add_error_context, list_operations


def check_precedent(commands: Sequence[Command]) -> None:
    """Raise StreamError at the first kernel without precedent. The simulator itself can run such a kernel."""
    for index, action in list_operations(commands):
        if isinstance(action, Kernel):
            for violation in itertools.chain.from_iterable(map(_find_violations, action.members)):
                with add_error_context(index, action.name):
                    raise StreamError(f"{violation}, which has no precedent in Vela's streams")


def _find_violations(kernel: Kernel) -> Iterator[str]:
    yield from kernel.find_unprecedented_features()
    for name, feature_map in (("IFM", kernel.ifm), ("IFM2", kernel.ifm2), ("OFM", kernel.ofm)):
        if feature_map:
            (height0, height1), width0, shape = feature_map.top_heights, feature_map.left_width, feature_map.shape
            if height0 > shape.h or height1 != height0 or width0 > shape.w:
                yield f"tiles a {shape.h}x{shape.w} {name} with HEIGHT0 {height0}, HEIGHT1 {height1}, WIDTH0 {width0}"
