"""Sets the cycles that a board measured beside the estimates."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import RenderableType

from tir_passes.hardware.registry import get_architecture
from tir_passes.support.errors import Refusal
from tvm_npu.explore import text
from tvm_npu.explore.views import Record, Table, View
from tvm_npu.frontends import read_file
from tvm_npu.support.board_log import CONFORMANCE, SELF_TEST, Fields, LoggedRun, compute_build_id, parse_log

_PORT_COUNTERS = {"read0": "port0_read_bytes", "write0": "port0_written_bytes", "read1": "port1_read_bytes"}
_STEP_COLUMNS = {
    "step": "Step",
    "result": "Result",
    "estimated_cycles": "Estimated cycles",
    "measured_cycles": "Measured cycles",
    "ratio": "Ratio",
}
_PORT_COLUMNS = {
    "port0_read_bytes": "Port 0 read",
    "port0_written_bytes": "Port 0 written",
    "port1_read_bytes": "Port 1 read",
}


class Measurement(View):
    """The last self-test of one build in a log, and the log's last conformance run."""

    title = "Measured on the board"

    def __init__(self, path: Path, payloads: Sequence[bytes] | None = None) -> None:
        """`payloads` are the command streams of the model that is being explained, if any."""
        runs = parse_log(read_file(path), path)
        self_tests = [run for run in runs if run.header["test"] == SELF_TEST]
        conformance_runs = [run for run in runs if run.header["test"] == CONFORMANCE]
        if payloads is not None:
            matches = [run for run in self_tests if run.header["build"] == compute_build_id(payloads)]
            if self_tests and not matches:
                header = self_tests[-1].header
                raise Refusal(
                    f"{path} is from another build: the model {header['model']!r} for {header['npu']}. Give the model "
                    "and the target flags that the firmware was compiled with, or omit the model."
                )
            self_tests = matches
        self.tables = {"self_test": _tabulate_steps(self_tests[-1], "Self-test")} if self_tests else {}
        for run in conformance_runs[-1:]:
            self.tables |= {
                "conformance": _tabulate_steps(run, "Conformance"),
                "assumptions": _tabulate_assumptions(run),
            }

    @property
    def parts(self) -> Sequence[Table]:
        return list(self.tables.values())

    def to_json_data(self) -> Record:
        return {"measured": self.tables}

    def render_lines(self) -> Iterator[RenderableType]:
        for table in self.parts:
            yield from table.render_lines()


def _get_integer(fields: Fields, key: str) -> int | None:
    return int(fields[key]) if key in fields else None


def _tabulate_steps(run: LoggedRun, title: str) -> Table:
    beat_bytes = get_architecture(run.header["npu"]).port_bytes
    records: list[Record] = []
    for fields in run.steps:
        estimate, cycles = _get_integer(fields, "estimate"), _get_integer(fields, "cycles")
        records.append(
            {
                "step": fields["step"],
                "result": fields["result"],
                "estimated_cycles": estimate,
                "measured_cycles": cycles,
                "ratio": cycles / estimate if cycles is not None and estimate else None,
                **{
                    key: int(fields[counter]) * beat_bytes if counter in fields else None
                    for counter, key in _PORT_COUNTERS.items()
                },
            }
        )
    failures = [record["step"] for record in records if record["result"] != "pass"]
    note = f"{run.header['model']} on {run.header['npu']}: "
    note += (
        f"{len(failures)} FAILED, first {failures[0]}."
        if failures
        else f"{text.format_count(len(records), 'step')} passed."
    )
    if (missing_count := int(run.header["steps"]) - len(records)) > 0:
        note += f" The log lacks {missing_count} of {run.header['steps']} steps."
    if timed := [record for record in records if record["ratio"] is not None]:
        measured, estimated = (sum(record[key] for record in timed) for key in ("measured_cycles", "estimated_cycles"))
        note += f" The NPU was active for {measured:,} cycles,"
        note += f" {measured / estimated:.2f} times the estimated {estimated:,}."
    else:
        note += " The firmware did not read the PMU, so the log has no cycles."
    # Failures come first, and then the largest underestimates.
    rows = sorted(records, key=lambda record: (record["result"] == "pass", -(record["ratio"] or 0)))
    return Table(title, note, records, _STEP_COLUMNS | (_PORT_COLUMNS if timed else {}), rows)


def _tabulate_assumptions(run: LoggedRun) -> Table:
    records = [
        {
            "assumption": fields["assumption"],
            "result": fields["result"],
            "relative_cost": int(fields["percent"]) / 100 if "percent" in fields else None,
        }
        for fields in run.assumptions
    ]
    note = "The relative cost is measured over estimated cycles of a probe stream, divided by that of its baseline."
    columns = {"assumption": "Assumption", "result": "Result", "relative_cost": "Relative cost"}
    return Table("Assumptions of the cost model", note, records, columns)
