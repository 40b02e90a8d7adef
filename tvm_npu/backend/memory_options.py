"""The options that keep inputs out of the arena, or weights in SRAM between inferences."""

from dataclasses import asdict, dataclass, replace

from relay_patterns.ir.graph import Graph
from relay_patterns.legalize import LoweredGraph
from relay_patterns.legalize.streamed_input import insert_input_layer
from tir_passes.hardware.accelerator import INPUT_REGIONS
from tir_passes.support.errors import Refusal

_SUPPORTED_FORMATS = ("c", "mlf")
_MISSING_CAPABILITIES = {
    "streamed_input": "request rows from the application between command streams",
    "external_inputs": "give the NPU an input outside its arena",
    "resident_weights": "keep a copy of weights in SRAM between inferences",
}


@dataclass(frozen=True)
class MemoryOptions:
    streamed_input: bool = False
    external_inputs: bool = False
    resident_weights: bool = False

    def __post_init__(self) -> None:
        if self.streamed_input and self.external_inputs:
            raise Refusal(
                "--streamed-input takes the input from a callback, and --external-inputs from a buffer. Give only one."
            )

    def check_output_format(self, format: str) -> None:
        if format not in _SUPPORTED_FORMATS and (names := [name for name, is_set in asdict(self).items() if is_set]):
            raise Refusal(
                f"The {format} format cannot express --{names[0].replace('_', '-')}, because its runtime cannot "
                f"{_MISSING_CAPABILITIES[names[0]]}. Use --output-format c or mlf, or leave that option out."
            )

    def apply_to_inputs(self, graph: Graph, lowered: LoweredGraph) -> LoweredGraph:
        if self.streamed_input:
            return insert_input_layer(graph, lowered)
        if not self.external_inputs:
            return lowered
        # Each needs a base address of the driver, so any further inputs, the smallest, are copied into the arena.
        inputs = sorted((buffer for buffer in lowered.network.inputs if buffer.nbytes), key=lambda x: -x.nbytes)
        return replace(lowered, network=replace(lowered.network, external_inputs=tuple(inputs[: len(INPUT_REGIONS)])))
