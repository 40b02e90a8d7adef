"""Operations outside the `qnn` dialect: standard Relax operators, TIR functions and other backends' functions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, s_tir, te, tirx

from relay_patterns.ir.operator import OpaqueOperator, Operator, Reason, to_list
from relay_patterns.ir.tensor import Tensor, TensorType
from relay_patterns.shapes import get_static_shape
from tir_passes.ir.views import Array


@dataclass(frozen=True)
class TirKernel(Operator):
    """A TIR function in destination-passing style: its parameters are the arguments, then the results."""

    name: str  # type: ignore[misc]  # The implemented Relax operator.
    function: tirx.PrimFunc

    def infer(self, *args: Tensor) -> list[TensorType]:
        results = list(self.function.params)[len(args) :]
        return [TensorType(get_static_shape(result), str(result.dtype)) for result in results]

    def compute(self, *args: te.Tensor) -> list[te.Tensor]:
        def inline_body(inputs: list[Any], outputs: list[Any]) -> Any:
            bindings = dict(zip(self.function.params, inputs + outputs, strict=True))
            return tvm_ffi.structural_map(self.function.body, [(tirx.Var, lambda var: bindings.get(var, var))])

        result_buffers = list(self.function.params)[len(args) :]
        shapes, dtypes = [result.shape for result in result_buffers], [str(result.dtype) for result in result_buffers]
        return to_list(te.extern(shapes, list(args), inline_body, dtype=dtypes))


@dataclass(frozen=True, eq=False)
class ExternalCall(OpaqueOperator):
    """A call of another backend's `Codegen` function, or of the packed function that `RunCodegen` made of one."""

    callee: Any  # A GlobalVar of `source_module`, or an ExternFunc.
    source_module: tvm.IRModule
    argument_types: tuple[TensorType, ...]

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def module_attrs(self) -> dict[str, Any]:
        """The attributes in which `RunCodegen` left the callee's code and constants."""
        attrs = self.source_module.attrs
        return {key: attrs[key] for key in ("external_mods", "const_name_to_constant") if key in attrs}

    def find_violations(self, *args: Tensor) -> list[Reason]:
        remedy = "Partition the module for the NPU first, if it should run there."
        return [Reason(f"{self.name} belongs to another backend", "only unclaimed operators run", remedy)]

    def build_call(self, builder: relax.BlockBuilder, arguments: Sequence[relax.Expr]) -> relax.Call:
        """Return the call, after adding the functions that it needs to the module of `builder`."""
        if isinstance(self.callee, relax.ExternFunc):
            return relax.call_dps_packed(self.callee, arguments, to_relax_type(self.results))
        pending = [self.callee]
        while pending:
            function = self.source_module[variable := pending.pop()]
            builder.update_func(variable, function)
            pending += relax.analysis.all_global_vars(function) if isinstance(function, relax.Function) else []
        return relax.Call(self.callee, list(arguments))

    def run_on_host(self, arguments: Sequence[Array]) -> list[Array]:
        result = self._host_function(*(tvm.runtime.tensor(np.asarray(x, order="C")) for x in arguments))
        return [x.numpy() for x in ([result] if isinstance(result, tvm.runtime.Tensor) else result)]

    @cached_property
    def _host_function(self) -> Any:
        builder = relax.BlockBuilder()
        parameters = [relax.Var(f"input{i}", relax.TensorType(*x)) for i, x in enumerate(self.argument_types)]
        with builder.function("main", parameters):
            builder.emit_func_output(builder.emit(self.build_call(builder, parameters)))
        mod = relax.transform.RunCodegen()(builder.get().with_attrs(self.module_attrs))
        return relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"]


def to_relax_type(results: Sequence[Tensor | TensorType]) -> Any:
    """Return the type of `results` in the form that `relax.call_tir` takes."""
    types = [relax.TensorType(result.shape, result.dtype) for result in results]
    return types if len(types) > 1 else types[0]


def expose_temporaries(function: Any) -> tirx.PrimFunc:
    """Turn root-level allocations into results, so that they are planned in the arena, not the stack."""
    if not isinstance(function.body, s_tir.SBlockRealize):
        return function
    root = function.body.block
    new_root = s_tir.SBlock([], [], [], root.name_hint, root.body, match_buffers=root.match_buffers)
    return tirx.PrimFunc([*function.params, *root.alloc_buffers], s_tir.SBlockRealize([], True, new_root))
