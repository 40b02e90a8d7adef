"""Measures the accuracy of a compiled model on a dataset, and the quantization error of its layers."""
