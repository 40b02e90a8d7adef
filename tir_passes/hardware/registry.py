"""The supported NPUs, by name."""

from tir_passes.hardware.architecture import Architecture
from tir_passes.hardware.u55 import architecture as u55
from tir_passes.hardware.u85 import architecture as u85
from tir_passes.support.errors import Refusal

ARCHITECTURES: dict[str, Architecture] = {
    architecture.name: architecture for architecture in (*u55.ARCHITECTURES, *u85.ARCHITECTURES)
}


def get_architecture(name: str) -> Architecture:
    if name.lower() not in ARCHITECTURES:
        raise Refusal(f"There is no accelerator {name!r}. Choose one of: {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[name.lower()]
