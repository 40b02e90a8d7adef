"""The parts of the simulator for Ethos-U55 and U65."""

from tvm_npu.simulator.families import Family
from tvm_npu.simulator.u55.decoder import U55Decoder
from tvm_npu.simulator.u55.executor import U55Executor
from tvm_npu.simulator.u55.limits import find_violations
from tvm_npu.simulator.vela import U55_OPCODES

FAMILY = Family(U55_OPCODES, U55Decoder, find_violations, U55Executor)
