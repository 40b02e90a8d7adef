"""The parts of the simulator for Ethos-U85."""

from tvm_npu.simulator.families import Family
from tvm_npu.simulator.u85.decoder import U85Decoder
from tvm_npu.simulator.u85.executor import U85Executor
from tvm_npu.simulator.u85.limits import find_violations
from tvm_npu.simulator.u85.opcodes import U85_OPCODES

FAMILY = Family(U85_OPCODES, U85Decoder, find_violations, U85Executor)
