"""Selects the calls of a functional PyTorch program that can be delegated to the NPU, and groups them into regions.

A layer is a call with an integer result, together with the calls that compute it from other such tensors: typically
dequantize, a float operator and quantize. The importer and the operator rules decide each layer as a whole.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from relay_patterns.transform import partition_graph
from tir_passes.hardware.architecture import Architecture
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.pytorch.normalize import assign_layer_names
from tvm_npu.frontends.pytorch.program import AtenProgram, Call
from tvm_npu.frontends.pytorch.reader import convert_program

BOUNDARY_DTYPES = ("int8", "int16", "int32")  # The runtime copies only these types to and from a delegate.
_FLOAT_INPUT_REASON = "it reads a float tensor that is not dequantized from 8 or 16 bits"
_SHARED_RESULT_REASON = "an operator outside the delegate reads one of its float results"
_FLOAT_RESULT_REASON = "its result is not quantized"
_VIEW_REASON = "it only reshapes, and has no neighbor on the NPU"


class Delegation(NamedTuple):
    regions: list[list[Call]]  # No path leaves a region and enters it again.
    reasons: dict[str, str]  # The reason why each other layer stays on the CPU, by its name.


def select_regions(program: AtenProgram, architecture: Architecture) -> Delegation:
    return _RegionSelector(program, architecture).select_regions()


class _RegionSelector:
    def __init__(self, program: AtenProgram, architecture: Architecture) -> None:
        self._program, self._architecture = program, architecture
        self._producers = {name: call for call in program.calls for name in call.outputs}
        self._consumers: dict[str, list[Call | None]] = defaultdict(list)  # None stands for the program's caller.
        self._variables = {*program.inputs, *program.states}
        for call in program.calls:
            for name in call.operands:
                self._consumers[name].append(call)
            if self._variables.intersection(call.operands):
                self._variables.update(call.outputs)
        for name in (*program.outputs, *program.states.values()):
            self._consumers[name].append(None)
        self._boundaries = {
            name for name in self._variables if name in program.types and program.types[name].dtype in BOUNDARY_DTYPES
        }
        self._reasons: dict[Call, str] = {}
        self._layers: dict[Call, set[Call]] = {}  # The calls of each remaining candidate, by its last call.
        for call in program.calls:
            if call.outputs and self._boundaries.issuperset(call.outputs):
                self._add_layer(call)

    def _add_layer(self, last: Call) -> None:
        calls, pending = {last}, [last]
        while pending:
            for name in set(pending.pop().operands) - self._boundaries:
                if (producer := self._producers.get(name)) is None and name in self._variables:
                    self._reasons |= dict.fromkeys(calls, _FLOAT_INPUT_REASON)
                    return
                if producer and producer not in calls:
                    calls.add(producer)
                    pending.append(producer)
        self._layers[last] = calls

    def select_regions(self) -> Delegation:
        """Check whole regions, and single layers only in a region that fails: usually one import decides."""
        while True:
            regions, layer_count = self._group_layers(), len(self._layers)
            for region in regions:
                if reason := self._find_reason(region):
                    layers = [last for last in self._layers if last in region]
                    reasons = {last: self._find_reason(self._layers[last]) for last in layers}
                    faults = {last: text for last, text in reasons.items() if text and text != _VIEW_REASON}
                    self._reject_layers(faults or dict.fromkeys(layers, reason))
            if len(self._layers) == layer_count:
                break
        delegated, names = set().union(*regions), assign_layer_names(self._program)
        return Delegation(
            [[call for call in self._program.calls if call in region] for region in regions],
            {
                names[call]: self._reasons.get(call, _FLOAT_RESULT_REASON)
                for call in self._program.calls
                if call not in delegated and "quantize_per_" not in call.operator and self._variables & {*call.outputs}
            },
        )

    def _reject_layers(self, reasons: Mapping[Call, str]) -> None:
        for last, reason in reasons.items():
            self._reasons = dict.fromkeys(self._layers.pop(last), reason) | self._reasons

    def _group_layers(self) -> list[set[Call]]:
        """Put each layer in its earliest region. Reject the layers whose inner results would have to leave it."""
        while True:
            phases: dict[str, int] = {}  # Odd phases run on the NPU.
            regions: dict[int, set[Call]] = defaultdict(set)
            layer_phases = {}
            for call in self._program.calls:
                is_layer = call in self._layers
                operands = self._get_inputs(self._layers[call]) if is_layer else call.operands
                phase = max((phases.get(name, 0) for name in operands), default=0)
                phase += phase % 2 != is_layer
                phases |= dict.fromkeys(call.outputs, phase)
                if is_layer:
                    layer_phases[call] = phase
                    regions[phase] |= self._layers[call]
            leaking = [
                last
                for last, phase in layer_phases.items()
                for call in self._layers[last] - {last}
                if any(consumer not in regions[phase] for name in call.outputs for consumer in self._consumers[name])
            ]
            if not leaking:
                return [regions[phase] for phase in sorted(regions)]
            self._reject_layers(dict.fromkeys(leaking, _SHARED_RESULT_REASON))

    def _get_inputs(self, calls: Collection[Call]) -> list[str]:
        names = {name for call in calls for name in call.operands if name in self._boundaries}
        return sorted(name for name in names if self._producers.get(name) not in calls)

    def _find_reason(self, calls: set[Call]) -> str | None:
        """Return why `calls` cannot form one command stream, or None if they can."""
        ordered = tuple(call for call in self._program.calls if call in calls)
        outputs = (x for call in ordered for x in call.outputs if not calls.issuperset(self._consumers[x]))
        region = replace(
            self._program, inputs=tuple(self._get_inputs(calls)), outputs=tuple(outputs), calls=ordered, states={}
        )
        region = replace(region, outputs=tuple(name for name in region.outputs if name in self._boundaries))
        try:
            partition = partition_graph(convert_program(region), self._architecture)
        except Refusal as refusal:
            return str(refusal)
        # A float operator explains more than the conversions around it.
        nodes = sorted(partition.reasons, key=lambda node: "quantize" in node.op.name)
        if nodes:
            return str(partition.reasons[nodes[0]][0])
        return None if partition.regions else _VIEW_REASON
