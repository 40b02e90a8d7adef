"""Converts float operators between dequantize and quantize to integer `qnn` operators, for ONNX and Relax.

Each replacement is within one quantization step of the rounded float result. Operators without such a replacement stay
in float32.
"""
