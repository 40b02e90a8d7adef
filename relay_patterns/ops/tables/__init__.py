"""Unary functions that the NPU computes with a lookup table (LUT)."""
