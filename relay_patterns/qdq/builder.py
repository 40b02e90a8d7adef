"""Builds a graph from float operators, and tracks which float tensors are dequantized integers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from relay_patterns.ir.fixed_point import enumerate_dtype_values, get_dtype_range
from relay_patterns.ir.graph import Graph, Node, make_constant
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tabulation import TabulatedFunction, compose_functions
from relay_patterns.ir.tensor import BYTE_TYPES, NARROW_TYPES, Quantization, Tensor
from relay_patterns.ops.cpu.scalar import FORMULAS, Dequantize, Formula
from relay_patterns.ops.elementwise.unary import Cast
from relay_patterns.ops.layout import Pad, Reshape, Slice, Transpose
from relay_patterns.qdq import matching, sums
from relay_patterns.qdq.bounds import infer_magnitude_bound
from relay_patterns.qdq.emitter import evaluate_op
from relay_patterns.qdq.float_outputs import fold_float_outputs
from relay_patterns.qdq.quantized_type import QuantizedType, match_clip_limits, match_selection_op
from relay_patterns.qdq.state import QdqState
from relay_patterns.simplify import eliminate_dead_nodes
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal


class QdqBuilder(QdqState):
    """Defines every float tensor. `finalize_graph` removes those that integer operators replace."""

    def __init__(self, nodes: list[Node]) -> None:
        super().__init__(nodes)
        self._inferred_quantization: dict[Tensor, Quantization] = {}

    def apply_op(self, op: Operator, *args: Tensor) -> Tensor:
        """Add an operator of the model, in integer form if that is exact."""
        if op.name.startswith("qnn.float") and (non_float_args := [x for x in args if x.dtype != "float32"]):
            raise Refusal(
                f"{non_float_args[0].name!r} is {non_float_args[0].dtype} where float32 is expected. "
                "Export it in float32."
            )
        result = self.emit_keeping_quantization(op, *args) if match_selection_op(op) else self.emit_op(op, *args)
        if result.data is not None:
            if args[0] in self.constant_scales and isinstance(op, Reshape | Transpose | Slice):
                self.constant_scales[result] = evaluate_op(op, [self.constant_scales[args[0]]])
            return result
        node = self.graph.nodes[-1]
        function = self._tabulate_node(node)
        if (integer_result := self._try_integer_form(node)) is not None:
            result = self._emit_dequantize(integer_result)
            self.functions |= {result: function} if function else {}  # Later operators merge into one table.
            return result
        result = sums.dequantize_accumulation(self, node) or result
        self.producers[result] = node
        if not self.recurrent_results.isdisjoint(args):
            self.recurrent_results.add(result)
        if result.dtype == "float32":
            self.bounds[result] = infer_magnitude_bound(self, node, result)
        if function:
            self.functions[result] = function
        return result

    def apply_formula(self, name: str, *args: Tensor | float | Array) -> Tensor:
        """Apply `FORMULAS[name]`. Arguments that are not tensors become float32 constants."""
        tensors = [x if isinstance(x, Tensor) else make_constant(np.asarray(x, np.float32)) for x in args]
        return self.apply_op(FORMULAS[name], *tensors)

    def dequantize_tensor(self, x: Tensor, scale: Array, zero_point: Array) -> Tensor:
        """Dequantize `x`. `scale` and `zero_point` broadcast against it."""
        if x.data is not None and np.isfinite(scale).all():
            result = make_constant(
                (x.data.astype(np.int64) - zero_point).astype(np.float32) * scale.astype(np.float32), x.name
            )
            # Any scale suits an all-zero channel.
            nonzero_scales = np.where(scale == 0, np.abs(scale).max() or 1, np.abs(scale))
            self.constant_scales[result] = np.broadcast_to(nonzero_scales.astype(np.float32), x.shape)
            return result
        _check_scale(x, scale)
        if x.dtype not in NARROW_TYPES or np.ptp(scale) or np.ptp(zero_point.astype(np.int64)):
            return self.apply_formula(
                "float_mul", self.apply_formula("float_sub", self.emit_op(Cast("float32"), x), zero_point), scale
            )
        quantization = Quantization(float(scale.flat[0]), int(zero_point.flat[0]))
        if x.quantization != quantization:
            self._propagate_quantization(x, quantization)
            x = self.graph.apply_op(Reshape(x.shape), x, name=x.name, quantization=quantization)
        return self._emit_dequantize(x)

    def quantize_tensor(self, x: Tensor, scale: Array, zero_point: Array, dtype: str) -> Tensor:
        """Quantize `x`, rounding ties to even. `scale` and `zero_point` broadcast against it."""
        _check_scale(x, scale)
        if x.data is not None:
            if np.isnan(x.data).any():
                raise Refusal(f"The constant {x.name!r} holds NaN. Train or export the model again.")
            with np.errstate(over="ignore"):  # Overflow saturates below.
                rounded = np.rint(x.data / scale.astype(np.float32)).astype(np.float64)
            return make_constant(np.clip(rounded + zero_point, *get_dtype_range(dtype)).astype(dtype), self.name)
        if x.dtype != "float32" or dtype not in (*NARROW_TYPES, "uint16"):
            raise Refusal(f"{x.name!r} goes from {x.dtype} to {dtype}. Quantize float32 to int8, uint8 or int16.")
        if np.ptp(scale) or np.ptp(zero_point.astype(np.int64)):
            unclamped = self.apply_formula(
                "float_add", self.apply_formula("float_round", self.apply_formula("div", x, scale)), zero_point
            )
            return self.emit_op(Cast(dtype), self.apply_formula("float_clip", unclamped, *get_dtype_range(dtype)))
        qtype = QuantizedType(
            Quantization(float(scale.flat[0]), int(zero_point.flat[0])), dtype, get_dtype_range(dtype)
        )
        return self.emit_op(Reshape(x.shape), matching.build_quantized(self, x, qtype), quantization=qtype.quantization)

    def finalize_graph(self, graph: Graph) -> Graph:
        """Eliminate dead nodes, and annotate integer inputs with the quantization that their consumers use."""
        graph = fold_float_outputs(self, graph)
        annotated_inputs = {
            x: replace(x, quantization=self._inferred_quantization[x])
            for x in graph.inputs
            if x in self._inferred_quantization
        }

        def substitute_inputs(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
            return tuple(annotated_inputs.get(x, x) for x in tensors)

        nodes = tuple(
            replace(node, inputs=substitute_inputs(node.inputs)) for node in eliminate_dead_nodes(graph).nodes
        )
        states = tuple(state._replace(next=annotated_inputs.get(state.next, state.next)) for state in graph.states)
        return Graph(substitute_inputs(graph.inputs), substitute_inputs(graph.outputs), nodes, states)

    def _propagate_quantization(self, x: Tensor, quantization: Quantization) -> None:
        while x not in self._inferred_quantization and not x.quantization:
            self._inferred_quantization[x] = quantization
            if x in self.producers and match_selection_op(self.producers[x].op):
                x = self.producers[x].inputs[0]

    def _emit_dequantize(self, x: Tensor) -> Tensor:
        assert x.quantization
        result = self.emit_op(Dequantize(x.quantization.scale, x.quantization.zero_point), x)
        self.quantized_sources[result] = x
        if x.dtype in BYTE_TYPES:
            self.functions[result] = TabulatedFunction(
                x, QuantizedType.from_tensor(x).dequantize_values(enumerate_dtype_values(x.dtype))
            )
        return result

    def _try_integer_form(self, node: Node) -> Tensor | None:
        """Return the quantized result of `node` if it only selects or clips quantized values, else None."""
        op, clip = match_selection_op(node.op), match_clip_limits(node)
        operands = node.inputs[:1] if clip else node.inputs[node.op.operand_slice]
        if not (op or clip) or not all(x in self.quantized_sources for x in operands):
            return None
        quantized_operands = [self.quantized_sources[x] for x in operands]
        qtype = QuantizedType.from_tensor(quantized_operands[0])
        if clip:
            is_exact = all(qtype.can_represent(limit) for limit in clip)
            return qtype.fold_clip(*clip).requantize_tensor(self, quantized_operands[0]) if is_exact else None
        if isinstance(op, Pad):
            op = (
                replace(op, value=int(qtype.quantize_values(op.value)))
                if qtype.can_represent(op.value, saturating=False)
                else None
            )
        if op is None or any(QuantizedType.from_tensor(x) != qtype for x in quantized_operands):
            return None
        return self.emit_keeping_quantization(op, *quantized_operands, *node.inputs[len(quantized_operands) :])

    def _tabulate_node(self, node: Node) -> TabulatedFunction | None:
        if not isinstance(node.op, Formula):
            return None
        return compose_functions(node.inputs, node.outputs[0], self._find_function, partial(evaluate_op, node.op))

    def _find_function(self, x: Tensor) -> TabulatedFunction | None:
        """Return the function that gives `x`. A rearranged function is that function of the rearranged source."""
        node = None if x in self.functions else self.producers.get(x)
        is_layout_op = node and isinstance(node.op, Reshape | Transpose | Slice)
        if node and is_layout_op and (function := self._find_function(node.inputs[0])):
            self.functions[x] = function._replace(source=self.emit_keeping_quantization(node.op, function.source))
        return self.functions.get(x)


def _check_scale(x: Tensor, scale: Array) -> None:
    if not (np.isfinite(scale) & (scale > 0)).all():
        raise Refusal(f"A scale of {x.name!r} is not a positive number. Calibrate the model again.")
