import itertools

import numpy as np
import pytest
import tvm
from tvm import te

import tvm_npu
from tests.samples import SHAPES
from tir_passes.hardware.accelerator import Op, Upscale
from tir_passes.ir import records
from tir_passes.ir.layers import Layer, Window
from tir_passes.ir.views import Buffer
from tir_passes.te.access import build_access_pattern, get_input_range
from tvm_npu.codegen.u55.translator import encode_command_stream, to_vela_objects


@pytest.mark.parametrize(("accelerator", "optimise"), [("ethos-u55-128", "Performance"), ("ethos-u65-512", "Size")])
def test_tvmscript_round_trip_preserves_stream(accelerator, optimise):
    program = tvm_npu.build(SHAPES, accelerator, optimise=optimise).program
    [step] = program.steps
    parsed = tvm.script.from_source(step.function.script())
    assert encode_command_stream(parsed, program.system.architecture) == step.payload


def test_each_record_maps_to_one_vela_operation():
    [step] = tvm_npu.build(SHAPES, "ethos-u55-128").program.steps
    operations = records.from_tir(step.function)
    for record, operation in zip(operations, to_vela_objects(operations), strict=True):
        if isinstance(record, records.Copy):
            assert (operation.src.address, operation.src.length) == (record.source.offset, record.length)
        else:
            assert operation.ofm.shape == record.ofm[:3]
            assert operation.ifm.quantization.zero_point == record.ifm.quantization.zero_point


@pytest.mark.parametrize(
    ("window", "outputs", "expected"),
    [
        (Window((3, 1), pad_before=(1, 0)), (0, 2), (0, 3, 1, 0)),
        (Window((5, 1), (2, 1), pad_before=(2, 0)), (3, 5), (4, 9, 0, 2)),
        (Window((3, 1), dilation=(2, 1), pad_before=(2, 0)), (3, 4), (1, 6, 0, 0)),
        (Window((3, 1), pad_before=(1, 0), upscale=Upscale.NEAREST), (5, 8), (2, 5, 0, 0)),
    ],
)
def test_input_range_has_expected_rows_and_padding(window, outputs, expected):
    ifm = Buffer("map", (9, 1, 9), "int8").as_view()
    assert get_input_range(Layer("layer", Op.DEPTHWISE, ifm, ifm, window=window), 0, *outputs) == expected


@pytest.mark.parametrize(
    ("window", "height"),
    [
        (Window((3, 1), pad_before=(1, 0)), 9),
        (Window((5, 1), (2, 1), pad_before=(2, 0)), 5),
        (Window((3, 1), dilation=(2, 1), pad_before=(2, 0)), 9),
        (Window((3, 1), pad_before=(1, 0), upscale=Upscale.NEAREST), 18),
    ],
)
def test_input_range_matches_compiled_access_pattern(window, height):
    ifm, ofm = (Buffer("map", (rows, 1, 9), "int8").as_view() for rows in (9, height))
    layer = Layer("layer", Op.DEPTHWISE, ifm, ofm, window=window)
    reads = build_access_pattern(layer)
    [source] = reads.op.input_tensors
    kernel = tvm.compile(te.create_prim_func([*(source.op.input_tensors or [source]), reads]), "llvm")
    read_counts = np.zeros((height, 1, 9), np.int32)  # channel r counts the reads of row r
    kernel(tvm.runtime.tensor(np.eye(9, dtype=np.int32)[:, None]), result := tvm.runtime.tensor(read_counts))
    for start, end in itertools.combinations(range(height + 1), 2):
        rows = np.flatnonzero(result.numpy()[start:end].sum(axis=(0, 1)))
        actual = get_input_range(layer, 0, start, end)
        assert actual.start <= rows[0] and rows[-1] < actual.end
        assert window.dilation[0] > 1 or (actual.start, actual.end) == (rows[0], rows[-1] + 1)
