"""File mutators: byte-level ones, and structure-aware ones that reach later compiler stages."""

import base64
import contextlib
import json
import math
import struct

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema

from tests.frontends.pytorch.models import pack_archive, unpack_archive
from tvm_npu.frontends.pytorch.reader import CONVERTERS as ATEN_CONVERTERS
from tvm_npu.frontends.tflite import file as tflite

_BOUNDARY_INTEGERS = (
    0,
    0,
    1,
    1,
    -1,
    -1,
    2,
    3,
    4,
    5,
    7,
    9,
    -2,
    -5,
    17,
    64,
    127,
    128,
    255,
    -129,
    65537,
    2**31 - 1,
    -(2**31),
)
_BOUNDARY_FLOATS = (0.0, -0.0, -1.0, 1.0, 1e-45, 1e-30, 1e-9, 1e9, 1e19, 3e38, math.inf, -math.inf, math.nan)
_STRING_VALUES = ("", "int8", "uint8", "int16", "int32", "int64", "float32", "bool", "float64", "NCHW", "NHWC", "é\0")


def _mutate_scalar(rng, original):
    if isinstance(original, bool | np.bool_):
        return not original
    if isinstance(original, float | np.floating):
        return rng.choice([*_BOUNDARY_FLOATS, float(original) * 1000, float(original) / 1000, -float(original)])
    return rng.choice(
        [*_BOUNDARY_INTEGERS, *[int(original) + 1, int(original) - 1, 2 * int(original), -int(original)] * 2]
    )


def _mutate_array(rng, original):
    mutated = original.copy()
    with np.errstate(all="ignore"):
        selection = rng.choice([slice(None), *[rng.randrange(original.size)] * 3])
        mutated.reshape(-1)[selection] = np.array(_mutate_scalar(rng, original.flat[0])).astype(original.dtype)
    return mutated


def _mutate_sequence(rng, items):
    """Drop, repeat or swap elements, in place."""
    a, b = rng.randrange(len(items)), rng.randrange(len(items))
    match rng.randrange(4):
        case 0:
            del items[a]
        case 1:
            items.insert(b, items[a])
        case 2:
            items[a], items[b] = items[b], items[a]
        case 3:
            del items[a:]


def _mutate_number_list(rng, original):
    mutated = list(original)
    if not mutated:
        return [rng.choice(_BOUNDARY_INTEGERS)]
    if rng.random() < 0.25:
        _mutate_sequence(rng, mutated)
    else:
        index = rng.randrange(len(mutated))
        mutated[index] = _mutate_scalar(rng, mutated[index])
    return mutated


def _replace_dimension(rng, shapes):
    """Replace one dimension size in all `shapes`, so that operand shapes can remain consistent."""
    original = rng.choice([size for shape in shapes for size in shape] or [1])
    mutated = rng.choice([0, 1, 1, 2, 3, original + 1, 2 * original, 257])
    return [[mutated if size == original else size for size in shape] for shape in shapes]


def _mutate_bytes(rng, data):
    mutated = bytearray(data)
    index = rng.randrange(len(mutated))
    match rng.randrange(5):
        case 0:
            del mutated[index:]
        case 1:
            del mutated[index : index + rng.randint(1, 8)]
        case 2:
            mutated[index & ~3 : (index & ~3) + 4] = struct.pack("<i", rng.choice(_BOUNDARY_INTEGERS))
        case _:
            for _ in range(rng.randint(1, 8)):
                mutated[rng.randrange(len(mutated))] ^= 1 << rng.randrange(8)
    return bytes(mutated)


def _mutate_field(rng, table, names=None):
    if table is None or not vars(table):
        return
    name = rng.choice(names or list(vars(table)))
    original = getattr(table, name)
    if isinstance(original, int | float):
        setattr(table, name, _mutate_scalar(rng, original))
    elif isinstance(original, list | np.ndarray):
        setattr(table, name, _mutate_number_list(rng, np.asarray(original).tolist()))
    else:
        setattr(table, name, None)


def _mutate_tflite(rng, data):
    model = schema.ModelT.InitFromPackedBuf(data)
    graph = rng.choice([model.subgraphs[0]] * 4 + model.subgraphs)
    if rng.random() < 0.5:  # An unknown output shape passes the importer's shape check.
        for operator in graph.operators:
            for index in operator.outputs:
                graph.tensors[index].shape = []
    for _ in range(rng.choice([1, 1, 2])):
        tensor, operator = rng.choice(graph.tensors), rng.choice(graph.operators)
        match rng.randrange(11):
            case 0:
                _mutate_field(rng, tensor, ["shape", "shape", "buffer", "isVariable", "quantization", "name"])
            case 1:
                tensor.type = rng.choice([0, 1, 2, 3, 4, 6, 7, 9, 15, 16, 17, rng.randrange(30)])
            case 2 | 3:
                _mutate_field(rng, tensor.quantization, ["scale", "scale", "zeroPoint", "quantizedDimension"])
            case 4 | 5:
                _mutate_field(rng, operator.builtinOptions)
            case 6:
                _mutate_field(rng, operator, ["inputs", "inputs", "outputs", "builtinOptions", "customOptions"])
            case 7:
                code = model.operatorCodes[operator.opcodeIndex]
                code.builtinCode, code.deprecatedBuiltinCode = rng.randrange(162), 0
            case 8:
                _mutate_field(rng, graph, ["inputs", "outputs"])
            case 9:
                constant_buffers = [
                    b for b in model.buffers if b.data is not None and len(b.data) and len(b.data) % 4 == 0
                ]
                for buffer in rng.sample(constant_buffers, min(len(constant_buffers), 1)):
                    buffer.data = _mutate_array(rng, buffer.data.view(np.int32)).view(np.uint8)
            case 10:
                computed = [x for x in graph.tensors if not x.buffer]
                for x, shape in zip(computed, _replace_dimension(rng, [list(x.shape) for x in computed]), strict=True):
                    x.shape = shape
    return tflite.serialize_model(model)


def _mutate_onnx_attribute(rng, attribute):
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, int | float | list):
        value = _mutate_number_list(rng, value) if isinstance(value, list) else _mutate_scalar(rng, value)
    if rng.random() < 0.15:
        value = rng.choice([b"\xff", "", 1, 0.5, [1], [0.5]])
    attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, value))


def _mutate_onnx(rng, data):
    model = onnx.ModelProto.FromString(data)
    graph = model.graph
    for _ in range(rng.choice([1, 1, 2])):
        node, declared = rng.choice(graph.node), rng.choice(graph.input).type.tensor_type
        initializer = rng.choice(graph.initializer)
        values = onnx.numpy_helper.to_array(initializer)
        match rng.randrange(11):
            case 0 | 1:
                initializer.CopyFrom(onnx.numpy_helper.from_array(_mutate_array(rng, values), initializer.name))
            case 2:
                shape = [abs(size) % 20 for size in _mutate_number_list(rng, values.shape)]
                initializer.CopyFrom(onnx.numpy_helper.from_array(np.resize(values, shape), initializer.name))
            case 3:
                dtype = rng.choice(_STRING_VALUES[1:9])
                initializer.CopyFrom(
                    onnx.numpy_helper.from_array(np.nan_to_num(values).astype(dtype), initializer.name)
                )
            case 4 | 5:
                _mutate_onnx_attribute(rng, rng.choice([x for node in graph.node for x in node.attribute]))
            case 6:
                sizes = _mutate_number_list(rng, [size.dim_value for size in declared.shape.dim])
                declared.shape.CopyFrom(onnx.TensorShapeProto(dim=[{"dim_value": size} for size in sizes]))
            case 7:
                names = ["", *(name for other in graph.node for name in (*other.input, *other.output))]
                operands = rng.choice([node.input, node.input, node.output])
                operands[rng.randrange(len(operands))] = rng.choice(names)
            case 8:
                _mutate_sequence(rng, rng.choice([node.input, node.input, node.output]))
            case 9:
                node.op_type = rng.choice(sorted({op_schema.name for op_schema in onnx.defs.get_all_schemas()}))
            case 10:
                model.opset_import[0].version = rng.randint(9, 25)
                declared.elem_type = rng.choice([declared.elem_type, rng.randrange(25)])
                graph.output.add(name=rng.choice([*node.input, *node.output]))
    return model.SerializeToString()


def _mutate_tosa(rng, data):
    """Mutate one FlatBuffer field without reserializing. Field numbers are those of TOSA's schema."""
    mutated = bytearray(data)

    def get_vector(table, field, dtype):
        offset = table.Offset(4 + 2 * field)
        count = offset and table.VectorLen(offset) // (np.dtype(dtype).itemsize if field > 1 else 1)
        return np.frombuffer(mutated, dtype, count, offset and table.Vector(offset))

    def get_tables(table, field):
        offset = table.Offset(4 + 2 * field)
        starts = [table.Vector(offset) + 4 * i for i in range(table.VectorLen(offset))] if offset else []
        return [flatbuffers.Table(mutated, table.Indirect(start)) for start in starts]

    def get_scalar(table, field):
        offset = table.Offset(4 + 2 * field)
        return np.frombuffer(mutated, np.int32, bool(offset), table.Pos + offset)

    [block] = get_tables(get_tables(flatbuffers.Table(mutated, int.from_bytes(mutated[:4], "little")), 1)[0], 1)
    operator, tensors = rng.choice(get_tables(block, 1)), get_tables(block, 2)
    attributes = flatbuffers.Table(mutated, operator.Indirect(operator.Pos + operator.Offset(8)))
    match rng.randrange(9):
        case 0:
            shapes = [get_vector(tensor, 1, np.int32) for tensor in tensors]
            for shape, sizes in zip(shapes, _replace_dimension(rng, [shape.tolist() for shape in shapes]), strict=True):
                shape[:] = sizes
            return bytes(mutated)
        case 1:
            target = get_vector(rng.choice(tensors), 1, np.int32)
        case 2:
            target = rng.choice([get_scalar(rng.choice(tensors), 2), get_scalar(operator, 0)])
        case 3 | 4:
            target = get_vector(rng.choice(tensors), 3, rng.choice([np.int8, np.int32]))
        case 5:
            target = get_vector(rng.choice(get_tables(block, 5)), 2, np.int64)
        case 6:
            target = get_scalar(attributes, rng.randrange(4))
        case 7:
            target = get_vector(attributes, rng.randrange(2), np.int32)
        case 8:  # Change the last digit of an operand name.
            name = rng.choice(get_tables(operator, 3)).Pos
            mutated[name + 3 + mutated[name]] = ord(str(rng.randrange(10)))
            return bytes(mutated)
    target[:] = _mutate_array(rng, target)
    return bytes(mutated)


def _mutate_relay(rng, data):
    document = json.loads(data)
    nodes, arrays = document["nodes"], document["b64ndarrays"]
    for _ in range(rng.choice([1, 1, 2])):
        match rng.randrange(8):
            case 0 | 1:
                fields = rng.choice([node for node in nodes if node["type_key"] == "IntImm"])["attrs"]
                fields["value"] = str(_mutate_scalar(rng, int(fields["value"])))
            case 2 | 3:
                fields = rng.choice([node["attrs"] for node in nodes if node.get("attrs")])
                name = rng.choice(list(fields))
                fields[name] = str(
                    rng.choice(
                        [
                            rng.randrange(len(nodes)),
                            *map(rng.choice, (_BOUNDARY_INTEGERS, _BOUNDARY_FLOATS, _STRING_VALUES)),
                        ]
                    )
                )
            case 4:
                _mutate_sequence(rng, rng.choice([node["data"] for node in nodes if node.get("data")]))
            case 5:
                named = [node for node in nodes if "repr_str" in node]
                rng.choice(named)["repr_str"] = rng.choice(named)["repr_str"]
            case 6 | 7:  # Overwrite the last 4 bytes of a constant.
                index = rng.randrange(len(arrays))
                value = rng.choice(
                    [struct.pack("<i", rng.choice(_BOUNDARY_INTEGERS)), struct.pack("<f", rng.choice(_BOUNDARY_FLOATS))]
                )
                arrays[index] = base64.b64encode(base64.b64decode(arrays[index])[:-4] + value).decode()
    return json.dumps(document).encode()


def _iter_json_containers(value):
    if isinstance(value, dict | list) and value:
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_json_containers(item)


def _mutate_pt2(rng, data):
    members = unpack_archive(data)
    path = rng.choice(["models/model.json"] * 2 * len(members) + list(members))
    if not path.endswith(".json"):
        return pack_archive(members | {path: _mutate_bytes(rng, members[path])})
    containers = list(_iter_json_containers(document := json.loads(members[path])))
    container = rng.choice(containers)
    key = rng.choice(list(container)) if isinstance(container, dict) else rng.randrange(len(container))
    match container[key]:
        case int() | float() as number:
            container[key] = _mutate_scalar(rng, number)
        case str():
            same_field = [other[key] for other in containers if isinstance(other, dict) and key in other]
            operator = f"torch.ops.aten.{rng.choice(sorted(ATEN_CONVERTERS))}.default"
            container[key] = operator if key == "target" else rng.choice([*same_field, *_STRING_VALUES[:2]])
        case list() as items:
            _mutate_sequence(rng, items)
        case _:
            container[key] = rng.choice([None, {}, {"as_none": True}, {"as_int": 2}, {"as_ints": [0, -1]}])
    return pack_archive(members | {path: json.dumps(document)})


_STRUCTURAL_MUTATORS = {
    "pytorch": _mutate_pt2,
    "tflite": _mutate_tflite,
    "onnx": _mutate_onnx,
    "tosa": _mutate_tosa,
    "relay": _mutate_relay,
}


def mutate_file(rng, format, data):
    """Return a mutation of `data` that differs from it."""
    while True:
        mutator = _mutate_bytes if rng.random() < 0.3 else _STRUCTURAL_MUTATORS[format]
        # Retry if the selected field is absent or cannot represent the value.
        with contextlib.suppress(ArithmeticError, LookupError, TypeError, ValueError, struct.error):
            if (result := mutator(rng, data)) != data:
                return result
