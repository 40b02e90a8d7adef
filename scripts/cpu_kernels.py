"""Prints the instruction counts of common CPU kernels on QEMU's Cortex-M55. Run `python -m scripts.cpu_kernels`.

Each kernel is the generated C of a single-operator model, built with -O2 by GCC and by Clang, and checked against its
TE definition.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from flatbuffers import flexbuffers

import tvm_npu
from tests.deploy.firmware import disable_offloading
from tests.models import TfliteBuilder, assert_outputs_equal
from tvm_npu.backend.cpu_cycles import estimate_instructions
from tvm_npu.deploy.device import RunFlags, launch_on_qemu
from tvm_npu.deploy.qemu import COMPILERS
from tvm_npu.frontends.tflite.reader import import_tflite
from tvm_npu.runtime.executor import GraphRunner, generate_random_inputs

FEATURE_MAP_SHAPE = (1, 16, 16, 32)
# The title, the work count, the work unit, and a function that adds the operator.
Case = tuple[str, int, str, Callable[[Any], Any]]


def make_pointwise_case(code: str, source: str, result: str, operands: int = 1, **options: Any) -> Callable[[Any], Any]:
    return lambda builder: builder.add_op(
        code,
        [builder.add_input(FEATURE_MAP_SHAPE, source) for _ in range(operands)],
        builder.add_tensor(FEATURE_MAP_SHAPE, result),
        **options,
    )


def make_weighted_case(
    code: str, shape: tuple[int, ...], kernel: tuple[int, ...], axis: int, result: Any, **options: Any
) -> Any:
    def add_operator(builder: Any) -> Any:
        x, weights = builder.add_input(shape, zero_point=-5), builder.add_weights(kernel, axis=axis)
        return builder.add_op(
            code, [x, weights, builder.add_bias(x, weights)], builder.add_tensor(result, scale=0.2), **options
        )

    return add_operator


def add_softmax(builder: Any) -> Any:
    return builder.add_op(
        "SOFTMAX",
        [builder.add_input((8, 1024))],
        builder.add_tensor((8, 1024), scale=1 / 256, zero_point=-128),
        beta=1.0,
    )


def add_transpose(builder: Any) -> Any:
    x = builder.add_input(FEATURE_MAP_SHAPE)
    return builder.add_op(
        "TRANSPOSE", [x, builder.add_constant([0, 3, 1, 2])], builder.add_tensor_like(x, (1, 32, 16, 16))
    )


def add_batch_matmul(builder: Any) -> Any:
    operands = [builder.add_input((4, 32, 32), zero_point=zero_point) for zero_point in (-5, 3)]
    return builder.add_op("BATCH_MATMUL", operands, builder.add_tensor((4, 32, 32), scale=0.5))


def add_transposed_convolution(builder: Any) -> Any:
    x, weights = builder.add_input(FEATURE_MAP_SHAPE, zero_point=-5), builder.add_weights((32, 3, 3, 32), axis=0)
    inputs = [builder.add_constant([1, 32, 32, 32]), weights, x, builder.add_bias(x, weights)]
    return builder.add_op(
        "TRANSPOSE_CONV", inputs, builder.add_tensor((1, 32, 32, 32), scale=0.2), strideH=2, strideW=2
    )


def add_arg_max(builder: Any) -> Any:
    return builder.add_op(
        "ARG_MAX",
        [builder.add_input(FEATURE_MAP_SHAPE, "float32"), builder.add_constant([3])],
        builder.add_tensor(FEATURE_MAP_SHAPE[:3], "int32"),
        outputType="INT32",
    )


def add_gather(builder: Any) -> Any:
    return builder.add_op(
        "GATHER_ND",
        [builder.add_input(FEATURE_MAP_SHAPE[1:]), builder.add_input((256, 2), "int32")],
        builder.add_tensor((256, 32)),
    )


def make_pool_case(code: str) -> Callable[[Any], Any]:
    window = {"strideH": 1, "strideW": 1, "filterHeight": 3, "filterWidth": 3}
    return lambda builder: builder.add_op(
        code, [builder.add_input(FEATURE_MAP_SHAPE)], builder.add_tensor(FEATURE_MAP_SHAPE), **window
    )


def add_detection_postprocess(builder: Any) -> Any:
    offsets, scores = (
        builder.add_input((1, 1917, 4), "uint8", 0.02, 128),
        builder.add_input((1, 1917, 91), "uint8", 1 / 256),
    )
    anchors = builder.add_constant(builder.rng.integers(20, 200, (1917, 4)), "uint8", scale=1 / 256)
    options = {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0, "num_classes": 90}
    options |= {"max_detections": 10, "max_classes_per_detection": 1, "nms_score_threshold": 0.1}
    custom = flexbuffers.Dumps(options | {"nms_iou_threshold": 0.6})
    outputs = [builder.add_tensor((), "float32") for _ in range(4)]
    return builder.add_op("TFLite_Detection_PostProcess", [offsets, scores, anchors], outputs, custom=custom)


def generate_cases() -> Iterator[Case]:
    size, strides = 16 * 16 * 32, {"strideH": 1, "strideW": 1}
    yield "QUANTIZE, float32 to int8", size, "value", make_pointwise_case("QUANTIZE", "float32", "int8")
    yield "DEQUANTIZE, int8 to float32", size, "value", make_pointwise_case("DEQUANTIZE", "int8", "float32")
    yield "CAST, uint8 to float32", size, "value", make_pointwise_case("CAST", "uint8", "float32")
    yield "ADD, float32", size, "value", make_pointwise_case("ADD", "float32", "float32", 2)
    yield "DIV, float32", size, "value", make_pointwise_case("DIV", "float32", "float32", 2)
    yield "LOGISTIC, float32", size, "value", make_pointwise_case("LOGISTIC", "float32", "float32")
    yield "SOFTMAX, float32", size, "value", make_pointwise_case("SOFTMAX", "float32", "float32", beta=1.0)
    yield "ARG_MAX, float32", size, "value", add_arg_max
    yield "FLOOR_DIV, int32", size, "value", make_pointwise_case("FLOOR_DIV", "int32", "int32", 2)
    yield "LESS, int8", size, "value", make_pointwise_case("LESS", "int8", "bool", 2)
    yield "GATHER_ND, int8", size, "value", add_gather
    yield "Detection post-processing, 90 classes", 1917, "box", add_detection_postprocess
    yield "ADD, int8", size, "value", make_pointwise_case("ADD", "int8", "int8", 2)
    yield "SOFTMAX, int8", size, "value", add_softmax
    yield "TRANSPOSE, int8", size, "value", add_transpose
    yield "MAX_POOL_2D 3x3, int8", size, "value", make_pool_case("MAX_POOL_2D")
    yield "AVERAGE_POOL_2D 3x3, int8", size, "value", make_pool_case("AVERAGE_POOL_2D")
    yield (
        "CONV_2D 3x3, int8",
        size * 9 * 32,
        "MAC",
        make_weighted_case("CONV_2D", FEATURE_MAP_SHAPE, (32, 3, 3, 32), 0, FEATURE_MAP_SHAPE, **strides),
    )
    pointwise = make_weighted_case("CONV_2D", FEATURE_MAP_SHAPE, (32, 1, 1, 32), 0, FEATURE_MAP_SHAPE, **strides)
    yield "CONV_2D 1x1, int8", size * 32, "MAC", pointwise
    yield "TRANSPOSE_CONV 3x3, stride 2, int8", size * 9 * 32, "MAC", add_transposed_convolution
    yield "BATCH_MATMUL, int8", 4 * 32**3, "MAC", add_batch_matmul
    depthwise = make_weighted_case(
        "DEPTHWISE_CONV_2D", FEATURE_MAP_SHAPE, (1, 3, 3, 32), 3, FEATURE_MAP_SHAPE, depthMultiplier=1, **strides
    )
    yield "DEPTHWISE_CONV_2D 3x3, int8", size * 9, "MAC", depthwise
    yield (
        "FULLY_CONNECTED, int8",
        256 * 64,
        "MAC",
        make_weighted_case("FULLY_CONNECTED", (1, 256), (64, 256), 0, (1, 64)),
    )


def main() -> None:
    graphs = []
    for _, _, _, add_operator in generate_cases():
        builder = TfliteBuilder()
        builder.add_input((1,))  # A model without any quantized tensor is refused.
        outputs = add_operator(builder)
        graphs.append(import_tflite(builder.serialize_model(*(outputs if isinstance(outputs, list) else [outputs]))))
    compilations = [tvm_npu.build(disable_offloading(graph)).compilation for graph in graphs]
    with contextlib.ExitStack() as stack:
        images = [stack.enter_context(launch_on_qemu(*compilations, compiler=compiler)) for compiler in COMPILERS]
        print("| Kernel | Work | GCC | Clang | Estimate | Stack, bytes |\n|--|--:|--:|--:|--:|--:|")
        for (title, count, unit, _), graph, *runners in zip(generate_cases(), graphs, *images, strict=True):
            [inputs] = generate_random_inputs(graph.inputs, 1, seed=0)
            expected = GraphRunner(graph).run(*inputs)
            for runner in runners:
                assert_outputs_equal(runner.run(*inputs, calling_mode=RunFlags.MAPPED), expected, title)
            estimate = sum(estimate_instructions(step.node) for step in runners[0].program.cpu_steps)
            totals = [*(runner.instruction_count for runner in runners), estimate]
            figures = " | ".join(f"{total / count:,.{2 if total < 10 * count else 0}f}" for total in totals)
            work = f"{count:,} {unit}{'es' if unit == 'box' else 's'}"
            print(f"| {title} | {work} | {figures} | {max(runner.stack_bytes for runner in runners)} |")


if __name__ == "__main__":
    main()
