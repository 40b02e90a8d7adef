"""The notebook and the examples of the manual page run."""

import re
import shutil

import nbformat
from nbclient import NotebookClient

from tests.pytorch.pte import read_delegate_calls
from tests.samples import CHECKOUT


def test_notebook_keeps_accuracy_and_exports(tmp_path):
    shutil.copytree(CHECKOUT / "examples" / "shapes", tmp_path / "shapes")
    notebook = nbformat.read(CHECKOUT / "examples" / "from_pytorch_to_firmware.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "outputs go stale: clear them before committing"
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    text = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    counts = {name: int(count) for name, count in re.findall(r"(\w+): (\d+) of 100 correct", text)}
    assert counts["float"] >= 90
    assert counts["simulator"] >= counts["float"] - 3
    assert list(tmp_path.glob("output/pytorch_shapes/**/*.c"))
    [(network, _)] = read_delegate_calls((tmp_path / "output" / "shapes.pte").read_bytes())
    assert network.sizes[1] <= 8192


def test_manual_examples_write_pte(tmp_path, monkeypatch):
    page = (CHECKOUT / "docs" / "pytorch.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert len(read_delegate_calls((tmp_path / "model.pte").read_bytes())) == 1
