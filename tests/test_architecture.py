"""Only the `u55` and `u85` directories know the hardware of their NPUs."""

import ast
from pathlib import Path

from tir_passes.hardware.names import ACCELERATORS
from tir_passes.hardware.registry import ARCHITECTURES

ROOT = Path(__file__).parents[1]
FAMILIES = {architecture.family for architecture in ARCHITECTURES.values()}
# Each of these lists the families, with one line for each.
REGISTRIES = {
    "tir_passes/hardware/names.py",
    "tir_passes/hardware/registry.py",
    "tvm_npu/codegen/encoder.py",
    "tvm_npu/simulator/families.py",
}
PRIVATE_ATTRIBUTES = {"bank_count", "banks", "core_count", "ifm_granule", "is_u65", "micro_block", "micro_blocks"}


def find_family_references(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ImportFrom(module=str(module)) if FAMILIES & {*module.split("."), *(n.name for n in node.names)}:
                yield node.lineno
            case ast.Attribute(attr=name) if name in PRIVATE_ATTRIBUTES:
                yield node.lineno
            case ast.Compare() | ast.Match() if any(getattr(part, "attr", "") == "family" for part in ast.walk(node)):
                yield node.lineno


def test_references_are_detected():
    source = "from tvm_npu.codegen.u55 import vela\nnpu.config.micro_block\nnpu.family == 'u85'\nTABLE[npu.family]"
    assert sorted(find_family_references(source)) == [1, 2, 3]


def test_shared_code_is_independent_of_family():
    paths = (
        path.relative_to(ROOT)
        for package in ("relay_patterns", "tir_passes", "tvm_npu")
        for path in (ROOT / package).rglob("*.py")
    )
    shared = [path for path in paths if FAMILIES.isdisjoint(path.parts) and path.as_posix() not in REGISTRIES]
    references = [f"{path}:{line}" for path in shared for line in find_family_references((ROOT / path).read_bytes())]
    assert shared and not references


def test_names_match_registry():
    assert tuple(ARCHITECTURES) == ACCELERATORS
