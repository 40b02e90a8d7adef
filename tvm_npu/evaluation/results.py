"""The results of an evaluation, as terminal text, HTML and JSON."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from tvm_npu.explore import text
from tvm_npu.explore.views import Record, Table, View

_MAX_LISTED_CLASSES = 12


class Evaluation(View):
    title = "Evaluation"

    def __init__(self, summary: Record, classes: Sequence[Record], layers: Sequence[Record] | None) -> None:
        """`layers` is None without a float model."""
        self.summary, self.classes, self.layers = summary, classes, layers

    def to_json_data(self) -> Record:
        return self.summary | {"classes": self.classes, "layers": self.layers or []}

    @property
    def parts(self) -> Sequence[Table]:
        class_tables = [self._tabulate_classes()] if self.classes else []
        layer_tables = [] if self.layers is None else [self._tabulate_layers(self.layers)]
        return [self._tabulate_summary(), *class_tables, *layer_tables]

    def render_lines(self) -> Iterator[RenderableType]:
        for table in self.parts:
            yield from table.render_lines(max_rows=None)

    def _tabulate_summary(self) -> Table:
        summary = self.summary
        sample_count, compared_count = summary["sample_count"], summary["reference_sample_count"]
        measures = (
            ("Top-1 accuracy", "top1_accuracy", sample_count),
            ("Top-1 accuracy of the float model", "float_top1_accuracy", sample_count),
            ("Same class as the float model", "float_top1_agreement", sample_count),
            ("Same class as the reference", "reference_top1_agreement", compared_count),
            ("Same outputs as the reference", "reference_agreement", compared_count),
        )
        rows = [
            {"measure": label, "accuracy": summary[key], "count": count}
            for label, key, count in measures
            if summary[key] is not None
        ]
        note = f"The command streams ran on the simulator. The reference is {summary['reference']}."
        if summary["top1_accuracy"] is None:
            note += " Give --labels for the accuracy."
        if summary["reference_agreement"] < 1:
            note += " SOME OUTPUTS DIFFER from it: `tvm-npu verify --inputs` names the first layer that does."
        if normalization := summary["normalization"]:
            mean, std = (" ".join(f"{value + 0:.6g}" for value in normalization[key]) for key in ("mean", "std"))
            note += f" Images were resized bilinearly and normalized with --mean {mean} --std {std}."
        return Table("Accuracy", note, rows, {"measure": "Measure", "accuracy": "Result", "count": "Samples"})

    def _tabulate_classes(self) -> Table:
        rows = sorted(self.classes, key=lambda record: record["accuracy"])[:_MAX_LISTED_CLASSES]
        names = {"name": "Name"} if rows[0]["name"] else {}
        note = f"The {len(rows)} least accurate of {len(self.classes):,}." if len(rows) < len(self.classes) else ""
        return Table(
            "Classes", note, self.classes, {"label": "Class", **names, "count": "Count", "accuracy": "Top-1"}, rows
        )

    def _tabulate_layers(self, layers: Sequence[Record]) -> Table:
        note = "SQNR is the ratio of the float tensor's energy to that of the error, which accumulates."
        if not layers:
            note = "No tensor resembles one of the float model. Check that it is the model that was quantized."
        elif losses := [layer for layer in layers if (layer["sqnr_loss_db"] or 0) > 0]:
            worst = max(losses, key=lambda layer: layer["sqnr_loss_db"])
            note += (
                f" It falls most, by {worst['sqnr_loss_db']:.1f} dB, "
                f"in {worst['operator']} {text.truncate_name(worst['name'])}."
            )
        columns = {"name": "Layer", "operator": "Operator", "sqnr_db": "SQNR dB", "sqnr_loss_db": "Loss dB"}
        columns |= {"rms_error_lsb": "RMS error, LSB", "clipped_share": "Clipped"}
        return Table("Quantization error per layer", note, layers, columns)
