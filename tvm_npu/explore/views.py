"""Base classes of the views, which render as notebook HTML, terminal text or a standalone page."""

import base64
import functools
import hashlib
import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import rich.box
import rich.table
from markupsafe import Markup
from rich.console import Console, RenderableType
from rich.text import Text

from tvm_npu.explore import text
from tvm_npu.support.files import has_mark, write_files

Record = dict[str, Any]
_PAGE_MARK = " · tvm-npu</title>"  # from page.html
_JSON_GENERATOR = "tvm-npu"

# Mid tones are legible on light and dark backgrounds. Text inherits its colour.
COLOURS = {
    "npu": "#2a9d8f",
    "cpu": "#e0862b",
    "mac": "#3d8bd4",
    "output_stage": "#9b7fe0",
    "flash": "#e0a030",
    "sram": "#2a9d8f",
    "dram": "#d06b96",
    "waiting": "#9299a3",
    "mark": "#e2574c",
}
_MAX_TERMINAL_ROWS = 12
_PIPE_WIDTH = 120


@functools.cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tvm_npu.explore"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (
        text.escape_unprintable,
        text.truncate_name,
        text.format_size,
        text.format_count,
        text.format_shape,
        text.format_tensor_type,
    )
    environment.filters |= {function.__name__: function for function in filters}
    script = resources.read_text(__package__, "templates/graph.js", encoding="utf-8")
    environment.globals |= {
        "format_cell": text.format_cell,
        "colours": COLOURS,
        "graph_script": Markup(script),
        "graph_script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),  # No other may run.
    }
    return environment


def is_saved_view(path: Path) -> bool:
    """Whether `save` or `save_json` wrote `path`."""
    return has_mark(path, _PAGE_MARK) or has_mark(path, f'{{\n  "generator": "{_JSON_GENERATOR}",')


class View(ABC):
    title: str

    @property
    def parts(self) -> Sequence[View]:
        """The views to render, each with its own `template`."""
        return [self]

    @abstractmethod
    def render_lines(self) -> Iterator[RenderableType]:
        """Yield the renderables for the terminal."""

    def _repr_html_(self) -> str:
        # A notebook may show one view twice, so each rendering needs unique element IDs.
        return _get_environment().get_template("view.html").render(view=self, uid=f"n{secrets.token_hex(3)}")

    def render_html(self) -> str:
        """Return a self-contained HTML page."""
        return _get_environment().get_template("page.html").render(view=self, uid="layer")

    def save(self, path: str | Path) -> None:
        write_files(Path(path).parent, {Path(path).name: self.render_html()}, is_saved_view)

    def to_json_data(self) -> Record:
        """Return the view's values as plain data."""
        return {part.title: list(part) for part in self.parts if isinstance(part, Table)}

    def format_json(self) -> str:
        return json.dumps({"generator": _JSON_GENERATOR, **self.to_json_data()}, indent=2) + "\n"

    def save_json(self, path: str | Path) -> None:
        write_files(Path(path).parent, {Path(path).name: self.format_json()}, is_saved_view)

    def print_to_console(self) -> None:
        console = Console()
        console.width = console.width if console.is_terminal else _PIPE_WIDTH
        console.print(*self.render_lines(), sep="\n")

    def __repr__(self) -> str:
        console = Console(width=_PIPE_WIDTH, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(*self.render_lines(), sep="\n")
        return "\n".join(line.rstrip() for line in captured.get().splitlines()).strip()


class Table(View, list[Record]):
    """A list of plain records, as `pandas.DataFrame` accepts, that also renders as a view.

    `columns` maps each displayed key to its heading, and `rows` holds the displayed records (default: all). `figure`
    lazily computes the data that `template` renders.
    """

    def __init__(
        self,
        title: str,
        note: str,
        records: Iterable[Record],
        columns: Mapping[str, str],
        rows: Sequence[Record] | None = None,
        template: str = "table.html",
        figure: Callable[[], Any] | None = None,
    ) -> None:
        super().__init__(records)
        self.title, self.note, self.columns, self.template, self.figure = title, note, columns, template, figure
        self.rows = list(self) if rows is None else rows

    @property
    def numeric_columns(self) -> set[str]:
        return {key for key in self.columns if any(type(row[key]) in (int, float) for row in self.rows)}

    def render_lines(self, max_rows: int | None = _MAX_TERMINAL_ROWS) -> Iterator[RenderableType]:
        yield from render_heading(self.title, self.note)
        if not self.rows:
            return
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for key, label in self.columns.items():
            table.add_column(label, justify="right" if key in self.numeric_columns else "left", overflow="fold")
        for row in self.rows[:max_rows]:
            table.add_row(*(Text(text.format_cell(key, row[key])) for key in self.columns))
        yield table
        if max_rows and len(self.rows) > max_rows:
            yield Text(f"and {len(self.rows) - max_rows:,} more, which the HTML page lists", "dim")


def render_heading(title: str, note: str) -> Iterator[Text]:
    yield Text(f"\n{text.escape_unprintable(title)}", "bold")
    if note:
        yield Text(text.escape_unprintable(note))
