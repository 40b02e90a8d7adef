"""Executes and checks binary command streams, and estimates their cycles.

Depends only on the stream bytes and the hardware description.
"""

from tvm_npu.simulator.commands import StreamError
from tvm_npu.simulator.contents import ExpectedDataflow
from tvm_npu.simulator.listing import Listing, disassemble
from tvm_npu.simulator.memory import Span
from tvm_npu.simulator.performance import PerformanceEstimate, TraceEntry, estimate_performance
from tvm_npu.simulator.raw import RawNetwork
from tvm_npu.simulator.stream import Stream

__all__ = [
    "ExpectedDataflow",
    "Listing",
    "PerformanceEstimate",
    "RawNetwork",
    "Span",
    "Stream",
    "StreamError",
    "TraceEntry",
    "disassemble",
    "estimate_performance",
]
