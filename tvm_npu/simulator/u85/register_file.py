"""Tracks which registers of Ethos-U85 hold a defined value."""

from tvm_npu.simulator.commands import StreamError
from tvm_npu.simulator.registers import FEATURE_MAP_FIELDS

# Vela writes these before each member of a chain and after the last, even if their values are unchanged.
_CHAIN_REGISTERS = ("OFM_PRECISION", *(f"{name}_{field}" for name in ("IFM", "IFM2") for field in FEATURE_MAP_FIELDS))


class RegisterFile(dict[str, int]):
    """Raises StreamError on reading a register that the stream has not written, or that a chain has invalidated."""

    def __init__(self) -> None:
        super().__init__()
        self._retained: dict[str, int] = {}  # The chain registers that were last written for an earlier kernel.

    def __missing__(self, name: str) -> int:
        if name not in self._retained:
            condition = ", or not again around a chain" if name in _CHAIN_REGISTERS else ""
            raise StreamError(f"depends on {name}, which the stream has not written{condition}")
        return self._retained[name]

    def discard_retained(self) -> None:
        self._retained.clear()

    def finish_kernel(self, is_in_chain: bool) -> None:
        for name in self.keys() & _CHAIN_REGISTERS:
            value = self.pop(name)
            if not is_in_chain:
                self._retained[name] = value
