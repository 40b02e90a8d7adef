"""Build Relay modules in the JSON format of TVM 0.18, without depending on that release."""

import base64
import io
import json
import struct
import tarfile
from typing import NamedTuple

import numpy as np


class NodeRef(NamedTuple):
    index: int


class StringObject(str):
    """A string that TVM serializes as a separate object, such as a layout."""


def serialize_tensor(array):
    header = 0xDD5E40F096B4A13F, 0, 1, 0, array.ndim, "iuf".index(array.dtype.kind), 8 * array.itemsize, 1
    return struct.pack(f"<QQiiiBBH{array.ndim + 1}q", *header, *array.shape, array.nbytes) + array.tobytes()


class RelayModuleBuilder:
    """Non-expression arguments become constants. List and `StringObject` attributes become objects."""

    def __init__(self):
        self.nodes, self.arrays, self.parameters = [{"type_key": ""}], [], []

    def add_node(self, type_key, attributes=None, **members):
        attributes = {name: self._encode_field(value) for name, value in (attributes or {}).items()}
        self.nodes.append({"type_key": type_key, "attrs": attributes, **members})
        return NodeRef(len(self.nodes) - 1)

    def _encode_field(self, value):
        is_object = value is None or isinstance(value, NodeRef | StringObject | list)
        return str(self.add_object(value).index if is_object else value)

    def add_object(self, value):
        if value is None or isinstance(value, NodeRef):
            return value or NodeRef(0)
        if isinstance(value, list):
            return self.add_node("Array", data=[self.add_object(element).index for element in value])
        if isinstance(value, str):
            return self.add_node("runtime.String", repr_str=value)
        return self.add_node("IntImm", {"value": value})

    def add_input(self, shape, dtype="int8", name="x"):
        declared = self.add_node("relay.TensorType", {"dtype": dtype, "shape": list(shape)})
        variable_id = self.add_node("relay.Id", {"name_hint": StringObject(name)})
        self.parameters.append(self.add_node("relay.Var", {"vid": variable_id, "type_annotation": declared}))
        return self.parameters[-1]

    def add_expression(self, value):
        if isinstance(value, NodeRef):
            return value
        if isinstance(value, list):
            return self.add_node("relay.Tuple", {"fields": [self.add_expression(element) for element in value]})
        array = np.asarray(value, {int: "int32", float: "float32"}.get(type(value)))
        self.arrays.append(base64.b64encode(serialize_tensor(array)).decode())
        return self.add_node("relay.Constant", {"data": len(self.arrays) - 1})

    def add_call(self, code, *args, **attributes):
        arguments = [self.add_expression(argument) for argument in args]
        fields = {
            "op": self.add_node("Op", repr_str=code),
            "args": arguments,
            "attrs": self.add_node("Attrs", attributes),
        }
        return self.add_node("relay.Call", fields)

    def add_variable(self, name="v"):
        return self.add_node("relay.Var", {"vid": self.add_node("relay.Id", {"name_hint": StringObject(name)})})

    def add_function_call(self, function, *args):
        return self.add_node("relay.Call", {"op": function, "args": [self.add_expression(x) for x in args]})

    def add_item(self, tuple_value, index):
        return self.add_node("relay.TupleGetItem", {"tuple_value": tuple_value, "index": index})

    def add_if(self, *expressions):
        fields = zip(("cond", "true_branch", "false_branch"), map(self.add_expression, expressions), strict=True)
        return self.add_node("relay.If", dict(fields))

    def add_let(self, variable, value, body):
        return self.add_node("relay.Let", {"var": variable, "value": value, "body": self.add_expression(body)})

    def add_while_loop(self, add_condition, add_body, *initial_values):
        """Add a local function that calls itself, which is how TVM's importers write a loop, and call it."""
        loop, parameters = self.add_variable("loop"), [self.add_variable() for _ in initial_values]
        body = self.add_if(add_condition(*parameters), self.add_function_call(loop, *add_body(*parameters)), parameters)
        function = self.add_node("relay.Function", {"params": parameters, "body": body})
        return self.add_function_call(self.add_let(loop, function, loop), *initial_values)

    def serialize_model(self, result, version="0.18.0", **functions):
        main = self.add_node("relay.Function", {"params": self.parameters, "body": self.add_expression(result)})
        entries = [
            node.index
            for name, function in {"main": main, **functions}.items()
            for node in (self.add_node("GlobalVar", {"name_hint": StringObject(name)}), function)
        ]
        root = self.add_node("IRModule", {"functions": self.add_node("Map", data=entries)})
        saved = {"root": root.index, "nodes": self.nodes, "b64ndarrays": self.arrays, "attrs": {"tvm_version": version}}
        return json.dumps(saved).encode()


def serialize_parameters(**arrays):
    names = b"".join(struct.pack("<Q", len(name)) + name.encode() for name in arrays)
    count = struct.pack("<Q", len(arrays))
    return (
        struct.pack("<QQ", 0xF7E58D4F05049CB7, 0)
        + count
        + names
        + count
        + b"".join(map(serialize_tensor, arrays.values()))
    )


def build_archive(members):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return stream.getvalue()
