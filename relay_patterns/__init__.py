"""The integer `qnn` dialect of Relax, and the lowering of its operators to NPU layers.

An importer builds an `ir` graph of `ops`, or `dialect` reads one from Relax; `qdq` converts quantize/dequantize
patterns to integer operators. The graph then passes through `simplify`, `partition` and `legalize`, where each
operator's lowering generates its layers with `emit`.
"""

CODEGEN = "ethos-u"  # The TVM target key, pipeline name and pattern prefix of this backend.
