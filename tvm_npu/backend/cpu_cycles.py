"""Estimates the cycles of CPU operators on a Cortex-M55, by the method in docs/performance.md."""

import math
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from relay_patterns.ir.cpu_kernels import get_cpu_kernel
from relay_patterns.ir.graph import Node
from relay_patterns.ir.loops import TEMPORARY_NAME
from relay_patterns.ops.cpu.detection import GatherNd
from relay_patterns.ops.cpu.scalar import FORMULAS
from relay_patterns.ops.sampling.pooling import AveragePool, MaxPool
from tvm_npu.helium import select_helium_kernel

# An assumption: QEMU counts no cycles. A Helium instruction takes two cycles and can overlap its successor by one;
# a scalar instruction takes one, plus the stalls of loads and branches.
CYCLES_PER_INSTRUCTION = 1.5

# Instructions in portable C, fitted to the counts that scripts/cpu_kernels.py measures with GCC.
_CALL_INSTRUCTIONS = 20
_ITERATION_INSTRUCTIONS = 2
_INT64_FACTOR = 2
_LIBM_INSTRUCTIONS = 38
_LIBM_FUNCTIONS = {f"tirx.{name}" for name in ("exp", "exp2", "log", "pow", "erf", "tanh", "sin", "cos", "fmod")}
_BRANCH_PROBABILITY = 0.5
# Measured instructions per output byte, and per tap of a window, where GCC vectorizes the portable C. It does so only
# if the last axis is a whole number of vectors.
_VECTORIZED_INSTRUCTIONS = {
    FORMULAS["float_add"].name: 0.31,
    GatherNd.name: 0.79,
    MaxPool.name: 1.04,
    AveragePool.name: 8.2,
}
_VECTOR_BYTES = 16


def estimate_cpu_cycles(node: Node) -> int:
    return round(CYCLES_PER_INSTRUCTION * estimate_instructions(node))


def estimate_instructions(node: Node) -> float:
    if kernel := select_helium_kernel(node):
        return _CALL_INSTRUCTIONS + kernel.instruction_count
    output = node.outputs[0]
    if node.op.name in _VECTORIZED_INSTRUCTIONS and output.shape and output.shape[-1] % _VECTOR_BYTES == 0:
        tap_count = math.prod(getattr(node.op, "size", ()))
        byte_count = output.size * np.dtype(output.dtype).itemsize
        return _CALL_INSTRUCTIONS + _VECTORIZED_INSTRUCTIONS[node.op.name] * byte_count * tap_count
    return _CALL_INSTRUCTIONS + _count_instructions(get_cpu_kernel(node).function.body)


def _count_accesses(buffer: Any) -> int:
    """Return the instructions of one load or store. A temporary is a register."""
    return int(buffer.name != TEMPORARY_NAME)


def _count_instructions(root: Any) -> float:
    """Count the loads, stores and arithmetic under `root`, weighted by the trip counts of their loops."""
    counts: list[float] = []

    def count_node(node: Any) -> Any:
        if isinstance(node, tirx.For):
            extent = int(node.extent) if isinstance(node.extent, tirx.IntImm) else 1
            counts.append(extent * (_count_instructions(node.body) + _ITERATION_INSTRUCTIONS * (extent > 1)))
        elif isinstance(node, s_tir.SBlockRealize):
            counts.append(_count_instructions(node.block.body))
        elif isinstance(node, tirx.IfThenElse):
            branches = (branch for branch in (node.then_case, node.else_case) if branch is not None)
            counts.append(
                _count_instructions(node.condition) + _BRANCH_PROBABILITY * sum(map(_count_instructions, branches))
            )
        elif isinstance(node, tirx.BufferStore):
            counts.append(_count_accesses(node.buffer) + _count_instructions(node.value))
        elif isinstance(node, tvm.ir.TensorLoad):
            counts.append(_count_accesses(node.source))  # The compiler reduces an index to a pointer increment.
        elif isinstance(node, tvm.ir.Call) and node.op.name in _LIBM_FUNCTIONS:
            counts.append(_LIBM_INSTRUCTIONS + sum(map(_count_instructions, node.args)))
        else:
            if isinstance(node, tirx.expr.BinaryOpExpr | tirx.expr.CmpExpr | tirx.Select | tvm.ir.Call):
                counts.append(_INT64_FACTOR if str(getattr(node.ty, "dtype", "")) == "int64" else 1)
            return tvm_ffi.WalkResult.ADVANCE
        return tvm_ffi.WalkResult.SKIP

    tvm_ffi.structural_walk(root, [(tirx.Stmt, count_node), (tvm.ir.Expr, count_node)], order="pre")
    return sum(counts)
