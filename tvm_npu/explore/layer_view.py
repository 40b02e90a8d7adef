"""Shows one layer at each IR level: TE, TIR records, Vela objects and commands."""

import enum
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rich.console import RenderableType
from rich.pretty import pretty_repr
from rich.text import Text
from tvm import te, tirx

from relay_patterns.ir.cpu_kernels import get_cpu_kernel
from relay_patterns.ir.graph import Node
from tir_passes.hardware.system import System
from tir_passes.ir import records
from tir_passes.ir.layers import Layer
from tir_passes.te.access import build_access_pattern
from tvm_npu.codegen.encoder import get_encoder
from tvm_npu.explore import text, workload
from tvm_npu.explore.source_operators import get_op_name
from tvm_npu.explore.views import Record, View, render_heading
from tvm_npu.simulator import Listing, PerformanceEstimate, TraceEntry, disassemble
from tvm_npu.simulator.commands import Dma, Kernel, list_operations
from tvm_npu.simulator.decoder import decode_payload

_LINE_WIDTH = 116


@dataclass(eq=False)
class EstimatedStream:
    """One NPU region. Its kernels and transfers have the same index in every list except `listing`."""

    name: str
    payload: bytes
    system: System
    estimate: PerformanceEstimate
    function: tirx.PrimFunc | None = None  # None for a stream from another compiler.

    @functools.cached_property
    def command_indices(self) -> list[int]:
        """The index of each kernel and transfer among all commands, which include waits."""
        return [index for index, entry in enumerate(self.estimate.trace) if not entry.name.endswith("wait")]

    @functools.cached_property
    def actions(self) -> list[Kernel | Dma]:
        return [action for _, action in list_operations(decode_payload(self.payload)[1])]

    @functools.cached_property
    def listing(self) -> list[Listing]:
        return disassemble(self.payload)

    @functools.cached_property
    def records(self) -> list[records.Operation]:
        return records.from_tir(self.function)

    @functools.cached_property
    def vela_objects(self) -> list[Any] | None:
        return get_encoder(self.system.architecture).to_vela_objects(self.records)


class StreamStep(NamedTuple):
    """A kernel or a transfer."""

    stream: EstimatedStream
    position: int
    layer: Layer | None = None

    @property
    def entry(self) -> TraceEntry:
        return self.stream.estimate.trace[self.stream.command_indices[self.position]]

    @property
    def action(self) -> Kernel | Dma:
        return self.stream.actions[self.position]

    @property
    def commands(self) -> list[Listing]:
        """The command of this step and the waits that precede it."""
        indices = self.stream.command_indices
        return self.stream.listing[indices[self.position - 1] + 1 if self.position else 0 : indices[self.position] + 1]


@dataclass(frozen=True, eq=False, repr=False)
class LayerView(View):
    number: int
    name: str
    operator: str  # As the user's model names it.
    nodes: Sequence[Node]
    steps: Sequence[StreamStep]
    reasons: Sequence[str] = ()  # The CPU fallback reasons.
    template = "layer.html"

    @property
    def title(self) -> str:  # type: ignore[override]
        return f"#{self.number} {self.operator} {text.truncate_name(self.name, 70)}"

    @property
    def op(self) -> str:
        """The `qnn` operators that implement the layer."""
        return " + ".join(dict.fromkeys(map(get_op_name, self.nodes))) or self.operator

    @property
    def cycles(self) -> int:
        return sum(step.entry.cycles for step in self.steps)

    def to_json_data(self) -> Record:
        """Return the layer's work and cost. A precompiled layer has no definition, so its MACs are those executed."""
        actions = [step.action for step in self.steps]
        executed_macs = sum(map(workload.count_executed_macs, actions))
        macs = sum(map(workload.count_operator_macs, self.nodes)) if self.nodes else executed_macs
        moved_bytes, utilization = dict.fromkeys(workload.MEMORY_LABELS, 0), None
        if self.steps:
            system = self.steps[0].stream.system
            moved_bytes = workload.count_moved_bytes(actions, system)
            peak_macs = self.cycles * system.architecture.throughput.macs_per_cycle
            utilization = min(macs, executed_macs) / peak_macs if macs and peak_macs else None
        return {
            "number": self.number,
            "name": self.name,
            "operator": self.operator,
            "processor": "NPU" if self.steps else "CPU" if self.reasons else "none",
            "kernels": sum(isinstance(action, Kernel) for action in actions),
            "cycles": self.cycles,
            "macs": macs,
            "executed_macs": executed_macs,
            "utilization": utilization,
            "bytes_moved": sum(moved_bytes.values()),
            **{f"{memory}_bytes_moved": byte_count for memory, byte_count in moved_bytes.items()},
        }

    @property
    def note(self) -> str:
        if not self.steps:
            no_kernel_note = (
                "It takes no kernel of its own: it is only addressing, or a neighbour's kernels do its work."
            )
            return f"On the CPU: {'. '.join(self.reasons)}." if self.reasons else no_kernel_note
        transfer_count = sum(step.entry.name == "dma" for step in self.steps)
        counts = {"kernel": len(self.steps) - transfer_count, "transfer": transfer_count}
        summary = " and ".join(text.format_count(count, noun) for noun, count in counts.items() if count)
        record = self.to_json_data()
        macs = f"{record['macs']:,} MACs and " if record["macs"] else ""
        return f"{summary}, in an estimated {self.cycles:,} cycles, for {macs}{record['bytes_moved']:,} bytes moved."

    @property
    def te(self) -> list[tirx.PrimFunc]:
        """The PrimFunc of each operator's TE definition, which is also its CPU kernel."""
        return [get_cpu_kernel(node).function for node in self.nodes]

    @property
    def accesses(self) -> list[Any]:
        """The TE access pattern of each NPU layer, from which its stripes are derived."""
        return [build_access_pattern(layer) for layer in dict.fromkeys(step.layer for step in self.steps) if layer]

    @property
    def records(self) -> list[records.Operation]:
        return [step.stream.records[step.position] for step in self.steps if step.stream.function]

    @property
    def tir(self) -> list[tirx.PrimFunc]:
        """The records as calls, in one PrimFunc per region that contains the layer."""
        return [
            records.to_tir(
                stream.name,
                [stream.records[step.position] for step in self.steps if step.stream is stream],
                records.get_region_buffers(stream.function),
            )
            for stream in dict.fromkeys(step.stream for step in self.steps)
            if stream.function
        ]

    @property
    def vela_objects(self) -> list[Any]:
        """Empty for an NPU whose encoder does not use Vela's API."""
        steps = (step for step in self.steps if step.stream.function)
        return [objects[step.position] for step in steps if (objects := step.stream.vela_objects)]

    @property
    def commands(self) -> list[Listing]:
        return [command for step in self.steps for command in step.commands]

    def format_ir_levels(self, max_steps: int | None = None) -> dict[str, str]:
        """Return the text of each IR level, for up to `max_steps` steps from the first kernel."""
        first = next((index for index, step in enumerate(self.steps) if step.entry.name != "dma"), 0)
        steps = self.steps if max_steps is None else self.steps[first : first + max_steps]
        part = LayerView(self.number, self.name, self.operator, self.nodes, steps)
        texts = {
            "TE: what it computes": [function.script() for function in self.te],
            "TE: what the NPU reads": [te.create_prim_func([_find_placeholder(x), x]).script() for x in part.accesses],
            "TIR records": [pretty_repr(record, max_width=_LINE_WIDTH) for record in part.records],
            "Vela objects": [
                pretty_repr(_to_plain_data(operation), max_width=_LINE_WIDTH) for operation in part.vela_objects
            ],
            "Commands": [format_listing(command) for command in part.commands],
        }
        return {level: "\n\n".join(sections) for level, sections in texts.items() if sections}

    def render_lines(self) -> Iterator[RenderableType]:
        yield from render_heading(self.title, self.note)
        for level, content in self.format_ir_levels().items():
            yield Text(f"\n{level}", "bold")
            yield Text(content)


def _find_placeholder(access: te.Tensor) -> te.Tensor:
    """Return the IFM of an access pattern, which may be read through an upscaling stage."""
    return _find_placeholder(access.op.input_tensors[0]) if access.op.input_tensors else access


def _to_plain_data(value: Any) -> Any:
    """Convert a Vela object, which has no `__repr__`, to nested dictionaries and lists."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, list):
        return [_to_plain_data(item) for item in value]
    if hasattr(value, "__dict__"):
        return {
            type(value).__name__: {
                key: _to_plain_data(field) for key, field in vars(value).items() if field is not None
            }
        }
    return value


def format_listing(command: Listing) -> str:
    fields = (f"    {key}: {value}" for key, value in command.fields.items())
    words = (f"  {offset:#08x}  {name:<28}{value:#x}" for offset, name, value in command.instructions)
    return "\n".join([f"{command.number}: {command.name}", *fields, *words])
