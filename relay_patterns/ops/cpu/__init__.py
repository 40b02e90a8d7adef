"""Operators that run on the CPU. Only the integer formulas of `scalar` also have NPU lowerings."""
