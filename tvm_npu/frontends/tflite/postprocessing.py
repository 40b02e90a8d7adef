"""Converters for post-processing in any dtype: cast, division, comparison, selection and NMS."""

from flatbuffers import flexbuffers

from relay_patterns.ir.fixed_point import quantize_scale
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import BYTE_TYPES, NARROW_TYPES, Tensor
from relay_patterns.ops.cpu.detection import DecodeBoxes, GatherNd, NonMaxSuppression
from relay_patterns.ops.cpu.fixed_normalization import L2Normalize
from relay_patterns.ops.cpu.scalar import FORMULAS, Comparable
from relay_patterns.ops.elementwise.quotient import Quotient
from relay_patterns.ops.elementwise.unary import Cast
from relay_patterns.ops.layout import Gather, Reshape
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.tflite.elementwise import get_quantization
from tvm_npu.frontends.tflite.floats import apply_fused_activation, dequantize_tensor
from tvm_npu.frontends.tflite.operation import TfliteOp, register_converter, register_float_converter

_DIVISIONS = ("DIV", "FLOOR_DIV", "FLOOR_MOD")
_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
_INT16_LEFT_SHIFT = 14  # The fraction bits with which LiteRT compares int16 values of different scales.
_DETECTIONS_PER_CLASS = 100  # This is TFLite's default.


@register_float_converter("CAST")
def convert_cast(op: TfliteOp) -> Tensor:
    [x], [out] = op.inputs, op.outputs
    if x.data is None and "float16" in (x.dtype, out.dtype):
        raise Refusal("It computes in float16. Export the model with float32 there.")
    return x if x.dtype == out.dtype else op.add_node(Cast(out.dtype), x)


@register_converter(*_DIVISIONS)
@register_float_converter(*_DIVISIONS)
def convert_division(op: TfliteOp) -> Tensor:
    a, b = _require_same_dtype(*op.inputs)
    if op.code == "DIV" and a.dtype in NARROW_TYPES:
        return _emit_quantized_division(op, a, b)
    return apply_fused_activation(op, op.add_node(FORMULAS[op.code.lower()], a, b))


def _emit_quantized_division(op: TfliteOp, a: Tensor, b: Tensor) -> Tensor:
    dividend, divisor, result = map(get_quantization, (a, b, op.outputs[0]))
    scale = quantize_scale(dividend.scale / (divisor.scale * result.scale))
    clamp = op.get_output_clamp()
    operator = Quotient(dividend.zero_point, divisor.zero_point, result.zero_point, scale, clamp)
    tables = [make_constant(Quotient.make_reciprocal_table(), "reciprocals")] if a.dtype in BYTE_TYPES else []
    return op.add_node(operator, a, b, *tables)


@register_converter("L2_NORMALIZATION")
def convert_l2_normalization(op: TfliteOp) -> Tensor:
    return op.add_node(L2Normalize(get_quantization(op.inputs[0]).zero_point), *op.inputs)


@register_converter(*_COMPARISONS)
@register_float_converter(*_COMPARISONS)
def convert_comparison(op: TfliteOp) -> Tensor:
    quantizations = {x.quantization for x in op.inputs}

    def rescale_operand(x: Tensor) -> Tensor:
        if x.quantization and x.dtype in BYTE_TYPES:
            operator = Comparable(x.quantization.zero_point, *quantize_scale(x.quantization.scale))
        elif x.dtype == "int16" and len(quantizations) > 1 and all(quantizations):
            quantization, max_scale = get_quantization(x), max(get_quantization(operand).scale for operand in op.inputs)
            operator = Comparable(
                quantization.zero_point, *quantize_scale(quantization.scale / (2 * max_scale)), _INT16_LEFT_SHIFT
            )
        else:
            return x
        return op.graph.apply_op(operator, x, name=f"{x.name}/comparable")

    return op.add_node(FORMULAS[op.code.lower()], *_require_same_dtype(*map(rescale_operand, op.inputs)))


@register_converter("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT")
def convert_logical(op: TfliteOp) -> Tensor:
    return op.add_node(FORMULAS[op.code.lower()], *op.inputs)


@register_converter("SELECT", "SELECT_V2")
@register_float_converter("SELECT", "SELECT_V2")
def convert_select(op: TfliteOp) -> Tensor:
    condition, a, b = op.inputs
    if op.code == "SELECT" and len(condition.shape) == 1:  # A 1-D condition selects slices along axis 0.
        shape = condition.shape + (1,) * (len(a.shape) - 1)
        condition = op.graph.apply_op(Reshape(shape), condition, name=f"{condition.name}/slices")
    return op.add_node(FORMULAS["select"], condition, *_require_same_dtype(a, b))


@register_converter("BasicClassifier")
def convert_basic_classifier(op: TfliteOp) -> list[Tensor]:
    op.check_input_dtypes("int32")
    scores, indices, thresholds = op.inputs
    selected = op.graph.apply_op(Gather(0), scores, indices, name=op.outputs[1].name)
    return [op.add_node(FORMULAS["greater_equal"], selected, thresholds), selected]


@register_converter("GATHER_ND")
def convert_gather_nd(op: TfliteOp) -> Tensor:
    return op.add_node(GatherNd(), *op.inputs)


@register_float_converter("TFLite_Detection_PostProcess")
def convert_detection_postprocess(op: TfliteOp) -> list[Tensor]:
    offsets, scores, anchors = op.inputs
    options, name = flexbuffers.Loads(op.options), op.outputs[0].name
    y, x, height, width = (float(options[f"{key}_scale"]) for key in "yxhw")
    decode = DecodeBoxes((y, x, height, width))
    corners = op.graph.apply_op(
        decode, dequantize_tensor(op, offsets), dequantize_tensor(op, anchors), name=f"{name}/corners"
    )
    use_regular_nms, quantization = options.get("use_regular_nms", False), get_quantization(scores)
    suppress = NonMaxSuppression(
        classes=int(options["num_classes"]),
        detections=int(options["max_detections"]),
        score_threshold=float(options["nms_score_threshold"]),
        overlap_threshold=float(options["nms_iou_threshold"]),
        per_class=int(options.get("detections_per_class", _DETECTIONS_PER_CLASS)) if use_regular_nms else None,
        labels=int(options["max_classes_per_detection"]),
        scale=quantization.scale,
        zero_point=quantization.zero_point,
    )
    if use_regular_nms and suppress.labels != 1:
        raise Refusal("use_regular_nms lists one class for each box. Export it with max_classes_per_detection=1.")
    return op.graph.apply_multi_output_op(suppress, corners, scores, name=name)


def _require_same_dtype(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if a.dtype != b.dtype:
        raise Refusal(f"Its operands are {a.dtype} and {b.dtype}. Export the model with one type for both.")
    return a, b
