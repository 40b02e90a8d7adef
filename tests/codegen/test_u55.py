"""The registers that the encoder for Ethos-U55 and U65 patches in the output of Vela's API."""

from tir_passes.hardware.accelerator import Op
from tir_passes.hardware.system import load_system
from tir_passes.ir.layers import Window
from tvm_npu.conformance.builder import SuiteBuilder
from tvm_npu.simulator import Stream


def test_tall_window_waits_for_all_of_its_rows():
    """The first block reads the last row of the previous OFM, which lies beyond the rows that the API considers."""
    suite = SuiteBuilder(load_system("ethos-u55-128"))
    case, shape = suite.add_case("tall-window"), (48, 2, 8)
    written = case.add_layer(Op.MAX_POOL, case.add_map(shape=shape), case.add_map(shape=shape), min_block_axes="h")
    case.add_layer(Op.MAX_POOL, written, case.add_map(shape=(1, 2, 8)), window=Window((48, 1)))
    [step] = suite.build_program().steps
    assert Stream(step.payload).commands[-1].action.block_dependency == 0
