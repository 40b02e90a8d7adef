"""Builds the TIR loops of kernels that carry a dependency between iterations, which `te.compute` cannot express."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import te, tirx

from relay_patterns.ir.tensor import TensorType

TEMPORARY_NAME = "temporary"  # Of the buffers of `StatementBuilder.bind_value`.


def make_loop(variable: Any, extent: Any, body: Any) -> Any:
    return tirx.For(variable, 0, extent, tirx.ForKind.SERIAL, body)


def make_if(condition: Any, *body: Any) -> Any:
    return tirx.IfThenElse(condition, tirx.stmt_seq(*body), None)


def make_loop_nest(extents: Sequence[Any], make_body: Callable[..., Any]) -> Any:
    """Return row-major loops around `make_body(*indices)`."""
    variables = [tirx.Var(f"i{axis}", "int32") for axis in range(len(extents))]
    body = make_body(*variables)
    for variable, extent in zip(reversed(variables), reversed(extents), strict=True):
        body = make_loop(variable, extent, body)
    return body


class StatementBuilder:
    """Collects the statements of a kernel in program order."""

    def __init__(self) -> None:
        self._statements: list[Any] = []

    def bind_value(self, value: Any) -> Any:
        """Evaluate `value` here, and return an expression for it that is valid in the enclosing loop body.

        The value is in a one-element buffer, which compilers turn into a register. With a `Bind`, TVM's analyzer would
        expand every use of the variable, which takes seconds for an FFT.
        """
        buffer = tirx.decl_buffer((1,), str(value.ty.dtype), TEMPORARY_NAME)
        self._statements += [tirx.AllocBuffer(buffer), tirx.BufferStore(buffer, value, [0])]
        return buffer[0]

    def store_element(self, buffer: Any, index: Sequence[Any], value: Any) -> None:
        """Store `value`, cast to the type of `buffer`."""
        self._statements.append(tirx.BufferStore(buffer, value.astype(str(buffer.dtype)), list(index)))

    @contextmanager
    def open_loop(self, extent: Any) -> Iterator[Any]:
        outer, self._statements, variable = self._statements, [], tirx.Var("i", "int32")
        yield variable
        self._statements = [*outer, make_loop(variable, extent, self.build_statement())]

    def build_statement(self) -> Any:
        return tirx.stmt_seq(*self._statements)


def compute_with_loops(
    emit_body: Callable[..., None], inputs: Sequence[te.Tensor], results: Sequence[TensorType]
) -> list[te.Tensor]:
    """Return the `results` of the stage that `emit_body(code, *input_buffers, *result_buffers)` defines."""

    def build_body(input_buffers: list[Any], result_buffers: list[Any]) -> Any:
        emit_body(code := StatementBuilder(), *input_buffers, *result_buffers)
        return code.build_statement()

    shapes, dtypes = (list(column) for column in zip(*results, strict=True))
    outputs = te.extern(shapes, list(inputs), build_body, dtype=dtypes, name="loops")
    return outputs if isinstance(outputs, list) else [outputs]
