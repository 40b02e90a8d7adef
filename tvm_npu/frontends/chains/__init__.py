"""Fusion for formats that decompose a `qnn` operator into a chain of primitives: TOSA and Relay."""
