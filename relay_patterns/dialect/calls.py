"""Registers the `qnn.*` operators with Relax, and stores an operator's fields as call attributes.

Two further attributes, `results` and `constants`, hold the names and quantization of those tensors.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote, unquote

import msgspec
import tvm
import tvm_ffi
from tvm import relax

import relay_patterns.ops  # noqa: F401  (declares the operators)
from relay_patterns import CODEGEN
from relay_patterns.ir.graph import Node, Signature
from relay_patterns.ir.operator import OPERATORS, Operator
from relay_patterns.ir.tensor import Quantization, Tensor, TensorType
from relay_patterns.target import get_current_accelerator
from tir_passes.support.errors import Refusal

_PLUGIN_OPERATORS = frozenset(tvm.ir.Op.list_op_names())  # `import tvm` has registered these, with the same hooks.
_BOUND_NODES: ContextVar[dict[Any, Node]] = ContextVar("bound_nodes")


class Label(msgspec.Struct, omit_defaults=True):
    """The tensor metadata that a Relax type cannot hold."""

    name: str
    quantization: Quantization | None = None


def to_attribute(value: object) -> Any:
    return msgspec.to_builtins(value, enc_hook=lambda scalar: scalar.item())


def _from_attribute(attribute: Any) -> Any:
    if isinstance(attribute, tvm_ffi.Array):
        return [_from_attribute(item) for item in attribute]
    if isinstance(attribute, tvm_ffi.Map | tvm.ir.DictAttrs):
        return {str(key): _from_attribute(item) for key, item in attribute.items()}
    return str(attribute) if isinstance(attribute, str) else attribute


def encode_labels(tensors: Iterable[Tensor]) -> Any:
    # Names are percent-encoded, because printing and parsing a script garbles text that is not ASCII.
    return to_attribute([Label(quote(tensor.name, safe="/:;, "), tensor.quantization) for tensor in tensors])


def decode_labels(owner: relax.Call | relax.Function, key: str) -> list[Label]:
    attribute = owner.attrs.get(key, ()) if isinstance(owner.attrs, tvm.ir.DictAttrs) else ()
    labels = msgspec.convert(_from_attribute(attribute), list[Label], strict=False)
    return [Label(unquote(label.name), label.quantization) for label in labels]


def as_signature_attribute(signature: Signature) -> list[str]:
    """The name, the input keys and the output keys, percent-encoded like labels."""
    return [quote(text) for text in (signature.name, *signature.input_keys, *signature.output_keys)]


def read_signature_attribute(function: relax.Function, input_count: int, output_count: int) -> Signature | None:
    """None also if a pass has changed the number of parameters or results, which invalidates the keys."""
    texts = tuple(unquote(str(text)) for text in function.attrs.get("signature", ()))
    if len(texts) != 1 + input_count + output_count:
        return None
    return Signature(texts[0], texts[1 : 1 + input_count], texts[1 + input_count :])


@contextmanager
def bind_calls(calls: Iterable[relax.Call], nodes: Iterable[Node]) -> Iterator[None]:
    """Let `read_call` skip decoding for `calls`, which were written from `nodes`, during a pass that retains them.

    Decoding takes three times as long as TVM's own work. Rewritten calls share the attributes of their original.
    """
    with _BOUND_NODES.set(
        {call.attrs: node for call, node in zip(calls, nodes, strict=True) if call.attrs is not None}
    ):
        yield


def read_call(call: relax.Call) -> tuple[Operator, Sequence[Tensor]]:
    """Return the operator and the arguments of `call`."""
    if node := _BOUND_NODES.get({}).get(call.attrs):
        return node.op, node.inputs
    arguments = [to_tensor(arg, Label(f"argument {i} of {call.op.name}")) for i, arg in enumerate(call.args)]
    return decode_operator(call), arguments


def decode_operator(call: relax.Call) -> Operator:
    try:  # Conversion is not strict, because TVMScript prints an infinite float as a string.
        return msgspec.convert(_from_attribute(call.attrs) or {}, OPERATORS[call.op.name], strict=False)
    except msgspec.ValidationError as error:
        raise Refusal(f"The attributes of {call.op.name} are wrong: {error}. Import the model again.") from None


def to_tensor(value: relax.Expr, label: Label) -> Tensor:
    """Return a `Tensor` with the type of `value`, and with its data if it is a constant."""
    shape = getattr(getattr(value.ty, "shape", None), "values", None)
    if shape is None or not all(isinstance(size, tvm.tirx.IntImm) for size in shape):
        raise Refusal(
            f"{label.name!r} is a {value.ty}, not a tensor of fixed shape. "
            "Fix the shapes first, for example with relax.transform.BindSymbolicVars."
        )
    data = value.value.numpy() if isinstance(value, tvm.ir.GenericConst) else None
    return Tensor(label.name, tuple(map(int, shape)), str(value.ty.dtype), label.quantization, data)


def infer_type(call: relax.Call, _context: object) -> tvm.ir.Type:
    op, arguments = read_call(call)
    return to_result_type(op.infer_result_types(*arguments))


def to_result_type(results: Sequence[Tensor | TensorType]) -> tvm.ir.Type:
    types = [_to_tensor_type(result.shape, result.dtype) for result in results]
    return types[0] if len(types) == 1 else tvm.ir.TupleType(types)


_to_tensor_type = functools.lru_cache(maxsize=1024)(relax.TensorType)


def legalize_call(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    if get_current_accelerator():
        raise Refusal(
            f"This pipeline would compile {call.op.name} for the CPU, although the target is an NPU. "
            f"Use the default pipeline, or relax_pipeline={CODEGEN!r}."
        )
    return builder.call_te(decode_operator(call).compute, *call.args, primfunc_name_hint=call.op.name.replace(".", "_"))


@functools.cache
def register_relax_op(name: str) -> tvm.ir.Op:
    if name not in _PLUGIN_OPERATORS:
        for key, value in {"FPurity": True, "FInferType": infer_type, "FLegalize": legalize_call}.items():
            tvm.ir.register_op_attr(name, key, value)
    return tvm.ir.Op.get(name)


for _name in OPERATORS:
    register_relax_op(_name)
