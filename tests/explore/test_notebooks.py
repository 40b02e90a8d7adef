"""The notebooks run, and both their stored and their new outputs contain the views."""

import nbformat
import pytest
from nbconvert import HTMLExporter

from scripts.update_notebooks import EXAMPLES, run_notebook

MAX_NOTEBOOK_BYTES = 250_000


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("from_model_to_firmware", "NPU_OP_CONV"),
        ("why_an_operator_fell_back", "tensors are integers"),
        ("trading_sram_for_speed", "The smallest accelerator that meets its budgets"),
    ],
)
def test_notebook_runs_and_exports(name, expected):
    path = EXAMPLES / f"{name}.ipynb"
    assert path.stat().st_size < MAX_NOTEBOOK_BYTES
    for notebook in (nbformat.read(path, as_version=4), run_notebook(path)):
        html, _ = HTMLExporter(template_name="basic").from_notebook_node(notebook)
        assert expected in html
        assert "<svg" in html
