"""The views of a compiled model: summary, operators, cycles, memory and schedule."""

import functools
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from relay_patterns.ir.graph import Node
from tir_passes.cascader.plan import Stripe
from tir_passes.ir.layers import CpuLayer
from tir_passes.support.errors import Refusal
from tvm_npu.backend.build import Build
from tvm_npu.backend.report import summarize_report
from tvm_npu.explore import cycles, memory, operators, schedule, text
from tvm_npu.explore.layer_view import EstimatedStream, LayerView, StreamStep, format_listing
from tvm_npu.explore.measurement import Measurement
from tvm_npu.explore.source_operators import get_source_operators
from tvm_npu.explore.views import Record, Table, View
from tvm_npu.runtime.program import NpuStep

_MAX_EXPANDED_LAYERS = 8  # The limit for the HTML page; `layer` returns any layer.


class Summary(Table):
    """A table with one record, which holds the scalar values of the report."""

    def __init__(self, title: str, note: str, report: Mapping[str, Any]) -> None:
        record = {key: value for key, value in report.items() if not isinstance(value, list | dict)}
        record |= {"cpu_ops": len(report["cpu_ops"]), "latency_ms": 1e3 * report["cycles"] / report["clock_hz"]}
        super().__init__(title, note, [record], {}, template="summary.html")
        self.report = report

    def render_lines(self, max_rows: int | None = None) -> Iterator[RenderableType]:
        yield Text(text.escape_unprintable(self.title), "bold")
        yield Text(summarize_report(self.report, include_fallbacks=False))
        if self.note:
            yield Text(self.note)


class Explanation(View):
    """The views that need only command streams, from any compiler."""

    streams: Sequence[EstimatedStream]
    summary: Summary
    measurement: Measurement | None = None

    @property
    @abstractmethod
    def layers(self) -> Sequence[LayerView]: ...

    @property
    @abstractmethod
    def fallbacks(self) -> Table: ...

    @property
    @abstractmethod
    def tables(self) -> Sequence[Table]:
        """The tables for the HTML page and the terminal."""

    @property
    def parts(self) -> Sequence[View]:
        return [*self._displayed_tables, self._slowest_layers]

    @property
    def _displayed_tables(self) -> Sequence[Table]:
        summary, *others = self.tables
        return [summary, *(self.measurement.parts if self.measurement else ()), *others]

    @functools.cached_property
    def cycles(self) -> Table:
        return cycles.build_cycles_table(layer for layer in self.layers if layer.steps)

    def add_measurement(self, log: str | Path) -> Measurement:
        """Add the cycles in the console output `log` of this build's self-test, or of the conformance firmware."""
        self.measurement = Measurement(Path(log), [stream.payload for stream in self.streams])
        return self.measurement

    def to_json_data(self) -> Record:
        bounds = {row["number"]: {key: row[key] for key in cycles.BOUNDS} for row in self.cycles}
        return {
            "summary": self.summary[0],
            "layers": [layer.to_json_data() | {"cycles_by_bound": bounds.get(layer.number)} for layer in self.layers],
            "fallbacks": self.fallbacks,
            **(self.measurement.to_json_data() if self.measurement else {}),
        }

    def layer(self, key: int | str) -> LayerView:
        """Return the layer whose number, name or unique name substring is `key`."""
        key_text, layers = str(key), self.layers
        candidates = (
            [layer for layer in layers if layer.name == key]
            or [layer for layer in layers if str(layer.number) == key_text.removeprefix("#")]
            or [layer for layer in layers if isinstance(key, str) and key.strip("…") in layer.name.split(";")[0]]
        )
        if len(candidates) != 1:
            examples = f", such as {' and '.join(layer.title for layer in candidates[:2])}" if candidates else ""
            raise Refusal(
                f"{len(candidates)} layers match {key!r}{examples}. Give a whole name, "
                f"or a number from 1 to {len(layers)}."
            )
        return candidates[0]

    def format_disassembly(self) -> str:
        """Return the listing of every command, headed by its layer."""
        layers_by_step = {(step.stream, step.position): layer for layer in self.layers for step in layer.steps}
        return "\n".join(
            f"\n; {stream.name}, {layers_by_step[stream, position].title}\n{format_listing(command)}"
            for stream in self.streams
            for position in range(len(stream.command_indices))
            for command in StreamStep(stream, position).commands
        )

    @property
    def _slowest_layers(self) -> Table:
        layers = [self.layer(row["number"]) for row in self.cycles.rows[:_MAX_EXPANDED_LAYERS]]
        note = "The first kernel of each, from its definition to its commands. Open any layer in full with --layer."
        return Table("Inside the slowest layers", note, [], {}, template="slowest.html", figure=lambda: layers)

    def render_lines(self) -> Iterator[RenderableType]:
        for table in self._displayed_tables:
            if table.template != "graph.html":
                yield from table.render_lines()


class BuildExplanation(Explanation):
    def __init__(self, built: Build, title: str) -> None:
        self.title, self._objective, self._compilation = title, built.compilation.options.objective, built.compilation
        self._partition = built.compilation.partition
        self.summary = Summary(title, "", built.report)
        npu_steps = (step for step in built.program.steps if isinstance(step, NpuStep))
        self.streams = [
            EstimatedStream(step.name, step.payload, built.program.system, estimate, step.function)
            for step, estimate in zip(npu_steps, built.compilation.performance_estimates, strict=True)
        ]

    def to_json_data(self) -> Record:
        return super().to_json_data() | {"memory": self.memory, "cascades": self.cascades, "front": self.front}

    @functools.cached_property
    def _source_operators(self) -> dict[str, str]:
        return get_source_operators(self._compilation.graph, self._partition.graph)

    @functools.cached_property
    def _layer_numbers(self) -> dict[str, int]:
        """The layer numbers by name, including input and state copies, which have no operator."""
        numbers = operators.assign_layer_numbers(self._partition)
        for layer in self._compilation.legalized.network.layers:
            numbers.setdefault(layer.source, len(numbers) + 1)
        return numbers

    @functools.cached_property
    def layers(self) -> Sequence[LayerView]:
        nodes: dict[str, list[Node]] = defaultdict(list)
        for node in self._partition.nodes:
            nodes[node.name].append(node)
        steps = self._group_steps_by_layer()

        def make_layer_view(name: str, number: int) -> LayerView:
            compute_nodes = [node for node in nodes[name] if not node.op.is_view] or nodes[name]
            reasons = [str(reason) for node in compute_nodes for reason in self._partition.reasons.get(node, ())]
            return LayerView(
                number, name, self._source_operators.get(name, "copy"), compute_nodes, steps.get(name, ()), reasons
            )

        return [make_layer_view(name, number) for name, number in self._layer_numbers.items()]

    def _group_steps_by_layer(self) -> dict[str, list[StreamStep]]:
        """Return the steps by layer name. A transfer belongs to the next stripe that reads its data."""
        planned = [step for step in self._compilation.plan.steps if not isinstance(step, CpuLayer)]
        locations = [(stream, position) for stream in self.streams for position in range(len(stream.command_indices))]
        steps_by_layer: dict[str, list[StreamStep]] = defaultdict(list)
        readers: dict[bytes, str] = {}
        next_layer = ""
        for step, location in reversed(list(zip(planned, locations, strict=True))):
            if isinstance(step, Stripe):
                next_layer = step.layer.source
                readers[step.constants.data if step.constants else b""] = next_layer
                steps_by_layer[next_layer].append(StreamStep(*location, step.layer))
            else:
                steps_by_layer[readers.get(step.data, next_layer)].append(StreamStep(*location))
        return {name: steps[::-1] for name, steps in steps_by_layer.items()}

    @functools.cached_property
    def operators(self) -> Table:
        return operators.build_operators_table(self._partition, self._source_operators)

    @functools.cached_property
    def fallbacks(self) -> Table:
        return operators.Fallbacks(self._partition, self._source_operators)

    @functools.cached_property
    def memory(self) -> Table:
        return memory.build_memory_table(self._compilation, self._layer_numbers)

    @functools.cached_property
    def cascades(self) -> Table:
        return schedule.build_cascades_table(self._compilation.plan, self._layer_numbers, self._source_operators)

    @functools.cached_property
    def front(self) -> Table:
        return schedule.build_front_table(self._compilation, self._objective)

    @property
    def tables(self) -> Sequence[Table]:
        fallbacks = [self.fallbacks] if self.fallbacks else []
        return [self.summary, *fallbacks, self.cycles, self.memory, self.cascades, self.front, self.operators]
