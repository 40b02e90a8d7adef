"""The examples in the documentation run, and its links resolve."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.frontends.onnx.models import save_model
from tests.frontends.onnx.networks import build_residual_network, convert_tflite_to_onnx
from tests.frontends.pytorch.models import build_conv_model
from tests.frontends.relay.modules import RelayModuleBuilder
from tests.frontends.tosa.models import TosaModelBuilder
from tests.samples import CHECKOUT, SHAPES
from tvm_npu.cli.main import main
from tvm_npu.deploy import qemu

PAGES = {
    path.relative_to(CHECKOUT).as_posix(): path.read_text(encoding="utf-8")
    for path in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
}


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def extract_commands():
    """Return the documented `tvm-npu` commands, except those whose model needs PyTorch."""
    scripts = (block for page in PAGES for block in extract_code_blocks(page, "sh") if "torch" not in block)
    lines = (line for script in scripts for line in script.replace("\\\n", "").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tvm-npu ")]


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """A working directory that contains the files that the examples name."""
    (tmp_path / "examples").symlink_to(CHECKOUT / "examples")
    shutil.copy(SHAPES, tmp_path / "model.tflite")
    save_model(convert_tflite_to_onnx(build_residual_network()), tmp_path)
    (tmp_path / "model.pt2").write_bytes(build_conv_model())
    tosa, relay = TosaModelBuilder(), RelayModuleBuilder()
    (tmp_path / "model.tosa").write_bytes(tosa.serialize_model(tosa.add_rescale(tosa.add_input((4, 10)), 0.5)))
    (tmp_path / "model.json").write_bytes(relay.serialize_model(relay.add_call("nn.relu", relay.add_input((4, 10)))))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_code_blocks(page, "python") and "torch" not in page]
)
def test_python_examples_run(page, example_directory):
    # Use a subprocess, because the examples register operators.
    subprocess.run([sys.executable, "-c", "\n".join(extract_code_blocks(page, "python"))], check=True)


@pytest.mark.parametrize("arguments", extract_commands(), ids=" ".join)
def test_commands_run(arguments, example_directory):
    if "qemu" in arguments and qemu.find_missing_packages():
        pytest.skip("needs Arm's GCC and QEMU")
    assert main(arguments) == 0


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (CHECKOUT / page).parent / path if path else CHECKOUT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
