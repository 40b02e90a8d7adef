"""Compiles the TE definition of a CPU operator to a plain C function with TVM's C code generator."""

import re
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from relay_patterns.ir.graph import Node
from tir_passes.support.errors import Refusal
from tvm_npu.deploy.c_schedule import schedule_kernel, unswitch_loops
from tvm_npu.deploy.c_text import format_literal, render_template, to_c_type
from tvm_npu.helium import select_helium_kernel

_SUBWORD_DTYPES = ("int8", "uint8", "int16", "uint16")
# TVM does not lower these; libm has them under the same names.
_LIBM_INTRINSICS = {f"tirx.{name}": name for name in ("fabs", "fmod", "exp2")}

_ROUNDING_FUNCTIONS = ("roundf", "nearbyintf")


class CKernel(NamedTuple):
    """A C function that takes the parameters of `CpuKernel.function` as pointers, omitting unused ones."""

    parameters: tuple[tuple[int, str, str], ...]  # The position, dtype and name of each.
    body: str
    min_max_helpers: frozenset[
        tuple[str, str]
    ]  # The helpers that the body calls, such as ("min", "int32") for min_int32.
    helium_body: str | None  # The statements that replace `body` on a CPU with Helium.


def generate_c_kernel(node: Node, is_disjoint: bool) -> CKernel:
    """`is_disjoint` says that no output overlaps another argument, which the Helium kernels require."""
    target = tvm.target.Target("c")
    function = schedule_kernel(node).with_attr({"global_symbol": "kernel", "target": target})
    try:
        function = _lower_prim_func(function)
        printer = _ExpressionPrinter(list(function.params)[: len(node.inputs)])
        for buffer in function.params:
            to_c_type(str(buffer.dtype))
        names = [f"arg{position}" for position in range(len(function.params))]
        pointers = [
            tirx.Var(name, tvm.ir.PointerType(tvm.ir.PrimType(str(buffer.dtype))))
            for name, buffer in zip(names, function.params, strict=True)
        ]
        declarations = (
            tirx.DeclBuffer(buffer, data=pointer) for buffer, pointer in zip(function.params, pointers, strict=True)
        )
        body = tirx.stmt_seq(*declarations, printer.rewrite_expressions(_remove_elem_offsets(function)))
        pointer_function = tirx.PrimFunc(pointers, body, ret_type=tvm.ir.TupleType([]), attrs=function.attrs)
        source = tvm.get_global_func("target.build.c")(
            tvm.IRModule({"kernel": pointer_function}), target
        ).inspect_source()
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1]
        raise Refusal(f"TVM cannot write C for {node.op.name} {node.name!r}: {cause}\nReplace the operator.") from error
    text = printer.substitute_literals(source[source.index("{\n", source.rindex(" kernel(")) :].rstrip())
    helium_body = _render_helium_body(node) if is_disjoint else None
    used = set(re.findall(r"\barg\d+\b", text + (helium_body or "")))
    parameters = tuple((i, str(function.params[i].dtype), name) for i, name in enumerate(names) if name in used)
    return CKernel(parameters, text, frozenset(printer.min_max_helpers), helium_body)


def _render_helium_body(node: Node) -> str | None:
    if not (kernel := select_helium_kernel(node)):
        return None
    operands = {"node": node, "op": node.op, "x": node.inputs[0], "y": node.outputs[0]}
    return render_template(f"helium/{kernel.template}.c.j2", **operands, **kernel.context).strip()


def _lower_prim_func(function: Any) -> Any:
    """Lower `function` without `tirx.build`, whose packed calling convention needs the TVM runtime."""
    block_passes, loop_passes = s_tir.transform, tirx.transform
    passes = [
        block_passes.LowerInitBlock(),
        block_passes.PlanAndUpdateBufferAllocationLocation(),
        block_passes.ConvertBlocksToOpaque(),
        block_passes.CompactBufferAllocation(),
        block_passes.LowerMatchBuffer(),
        block_passes.LowerOpaqueBlock(),
        loop_passes.FlattenBuffer(),
        loop_passes.NarrowDataType(32),
        loop_passes.StmtSimplify(),
        loop_passes.prim_func_pass(lambda function, *_: function.with_body(unswitch_loops(function.body)), opt_level=0),
        loop_passes.ConvertSSA(),
        loop_passes.StmtSimplify(),
        loop_passes.RemoveNoOp(),
        loop_passes.LowerIntrin(),
    ]
    return tvm.transform.Sequential(passes)(tvm.IRModule({"kernel": function}))["kernel"]


def _remove_elem_offsets(function: Any) -> Any:
    """Return the body with each `elem_offset` of `te.extern` set to 0, as plain pointers have none."""
    offsets = {buffer.elem_offset for buffer in function.params}
    return tvm_ffi.structural_map(
        function.body, [(tirx.Var, lambda v: tirx.const(0, v.ty.dtype) if v in offsets else v)]
    )


class _ExpressionPrinter:
    """Overrides the expressions that TVM's C code generator prints incorrectly.

    TVM prints floats to seven digits, reuses a stale min or max operand after a store, and lets C promote 8-bit and
    16-bit arithmetic.
    """

    def __init__(self, inputs: list[Any]) -> None:
        self._inputs = inputs
        self.min_max_helpers: set[tuple[str, str]] = set()
        self._literals: list[str] = []

    def rewrite_expressions(self, body: Any) -> Any:
        rules = [
            (tirx.FloatImm, self._rewrite_literal),
            (tvm.ir.Call, self._rewrite_libm_call),
            (tirx.Cast, self._isolate_conversion),
            (tirx.Min, lambda node: self._rewrite_min_max("min", node)),
            (tirx.Max, lambda node: self._rewrite_min_max("max", node)),
            *((kind, self._wrap_subword_arithmetic) for kind in (tirx.Add, tirx.Sub, tirx.Mul)),
        ]
        return tvm_ffi.structural_map(body, rules)

    def substitute_literals(self, text: str) -> str:
        text = text.replace("(int64_t)-9223372036854775808", "INT64_MIN")
        return re.sub(r"\bliteral_(\d+)\(\)", lambda match: self._literals[int(match[1])], text)

    def _rewrite_literal(self, node: Any) -> Any:
        dtype = str(node.ty.dtype)
        self._literals.append(f"({format_literal(node.value, dtype)})")
        return tirx.call_pure_extern(dtype, f"literal_{len(self._literals) - 1}")

    def _rewrite_min_max(self, kind: str, node: Any) -> Any:
        dtype = str(node.ty.dtype)
        if dtype == "float32":  # fminf and fmaxf take one instruction; a comparison takes four.
            return tirx.call_pure_extern(dtype, f"f{kind}f", node.a, node.b)
        self.min_max_helpers.add((kind, dtype))
        return tirx.call_pure_extern(dtype, f"{kind}_{dtype}", node.a, node.b)

    def _isolate_conversion(self, node: Any) -> Any:
        """Hide the arithmetic before a float32-to-integer cast from the C compiler; model.c.j2 has the reason."""
        value, dtype = node.value, str(node.ty.dtype)
        if str(value.ty.dtype) != "float32" or "int" not in dtype:
            return node
        is_input = isinstance(value, tvm.ir.TensorLoad) and any(value.source.same_as(x) for x in self._inputs)
        is_extern = isinstance(value, tvm.ir.Call) and value.op.name == "tirx.call_pure_extern"
        if is_input or (is_extern and value.args[0].value in _ROUNDING_FUNCTIONS):
            return node
        return tirx.Cast(dtype, tirx.call_pure_extern("float32", "VOLATILE_FLOAT", value))

    @staticmethod
    def _rewrite_libm_call(node: Any) -> Any:
        if (name := _LIBM_INTRINSICS.get(node.op.name)) is None:
            return node
        dtype = str(node.ty.dtype)
        return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *node.args)

    @staticmethod
    def _wrap_subword_arithmetic(node: Any) -> Any:
        dtype = str(node.ty.dtype)
        return (
            tirx.Cast(dtype, type(node)(*(tirx.Cast("uint32", x) for x in (node.a, node.b))))
            if dtype in _SUBWORD_DTYPES
            else node
        )
