"""Runs the notebooks in examples/ and stores their outputs, so that they can be read without running.

Arguments select notebooks. The PyTorch notebook needs the `executorch` extra.
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

EXAMPLES = Path(__file__).parents[1] / "examples"
_RANDOM_ID = re.compile(r'(?<=")n[0-9a-f]{6}(?=["-])')  # Each rendering of a view draws one.


def run_notebook(path: Path) -> nbformat.NotebookNode:
    """Return the notebook with new outputs, which depend on nothing but the code."""
    notebook: nbformat.NotebookNode = nbformat.read(path, as_version=4)
    metadata = dict(notebook.metadata)
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(EXAMPLES / "shapes", Path(directory, "shapes"))
        resources = {"metadata": {"path": directory}}
        NotebookClient(notebook, resources=resources, record_timing=False, coalesce_streams=True).execute()
    notebook.metadata = metadata
    for index, cell in enumerate(notebook.cells):
        if "outputs" in cell:
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
            for data in (output.data for output in cell.outputs if "text/html" in output.get("data", {})):
                data["text/html"] = _RANDOM_ID.sub(f"cell{index}", data["text/html"])
                del data["text/plain"]  # Every viewer prefers the HTML.
    return notebook


if __name__ == "__main__":
    for notebook_path in list(map(Path, sys.argv[1:])) or sorted(EXAMPLES.glob("*.ipynb")):
        nbformat.write(run_notebook(notebook_path), notebook_path)
        print(f"{notebook_path.name}: {notebook_path.stat().st_size:,} bytes")
