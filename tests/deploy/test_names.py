"""Several models' names in one output directory and in one firmware."""

import itertools
import re

import pytest
import yaml

import tvm_npu
from tests.deploy.firmware import link_application, needs_tools, run_firmware, run_gcc
from tests.models import TfliteBuilder, build_model
from tvm_npu.deploy import c


def build_adder(input_name="x", addend=1):
    """Return a model that adds `addend` to each of its 16 inputs."""
    model = TfliteBuilder()
    x = model.add_input((1, 16), name=input_name)
    return build_model(
        model.serialize_model(
            model.add_op("ADD", [x, model.add_constant([addend] * 16, "int8")], model.add_tensor_like(x))
        )
    )


def test_model_files_are_distinct_ignoring_case():
    built = build_adder()
    names = ["kws", "kws_data", "kws_data_data", "KWS_code", "kws_data_code", "vww", "vww_DATA"]
    files = [{path.lower() for path in c.generate_files(built, name) if path.startswith("tvmgen_")} for name in names]
    assert {"tvmgen_kws.h", "tvmgen_kws.c", "tvmgen_kws_data.c"} < files[0]
    assert all(first.isdisjoint(second) for first, second in itertools.combinations(files, 2))


@needs_tools
def test_models_with_suffixed_names_link_together(tmp_path):
    names = ["kws", "kws_data", "kws_map", "kws_run", "kws_initial", "kws_arena"]
    source = "#include <stdio.h>\n" + "".join(f'#include "tvmgen_{name}.h"\n' for name in names)
    source += "int main(void) {\nint8_t input[16] = {10}, output[16];\n"
    sources = []
    for addend, name in enumerate(names):
        built = build_adder(addend=addend)
        built.export(tmp_path, name=name)
        [group] = yaml.safe_load((tmp_path / f"tvmgen_{name}.clayer.yml").read_text())["layer"]["groups"]
        sources += [entry["file"] for entry in group["files"] if entry["file"].endswith(".c")]
        arguments = f"&(struct tvmgen_{name}_inputs){{input}}, &(struct tvmgen_{name}_outputs){{output}}, NULL"
        source += f'if (tvmgen_{name}_run({arguments})) return 1;\nprintf("%d ", output[0]);\n'
    image = link_application(tmp_path, source + "}\n", *sources)
    assert run_firmware(image, built.program.system.architecture).split() == ["10", "11", "12", "13", "14", "15"]


@needs_tools
@pytest.mark.parametrize("name, input_name", [("kws_data", "x"), ("KWS", "y")])
def test_macro_collision_fails_build(tmp_path, name, input_name):
    build_adder("data_x").export(tmp_path / "first", name="kws")
    build_adder(input_name).export(tmp_path / "second", name=name)
    (tmp_path / "main.c").write_text(f'#include "first/tvmgen_kws.h"\n#include "second/tvmgen_{name}.h"\n')
    assert "another --name" in run_gcc(tmp_path, "-fsyntax-only", "main.c")


def test_export_removes_only_obsolete_code_file(tmp_path):
    built = build_adder()
    built.export(tmp_path, name="kws_data")
    released_path = (tmp_path / "tvmgen_kws_data.code.c").rename(tmp_path / "tvmgen_kws_data.c")
    built.export(tmp_path, name="kws_data")
    assert not released_path.exists()
    for name in ("kws", "kws_data"):
        built.export(tmp_path, name=name)
    assert "tvmgen_kws_weights" in released_path.read_text()


@pytest.mark.parametrize("name", ["kws-v1.2", "模型 *", "x" * 200], ids=["punctuation", "unicode", "long"])
def test_name_is_any_file_stem(tmp_path, name):
    built = build_adder()
    for _ in range(2):
        for output_format, suffix in (("tflite", ".tflite"), ("raw", ".npz"), ("mlf", ".tar")):
            assert built.export(tmp_path, output_format, name)[0] == tmp_path / f"{name}{suffix}"
        header = built.export(tmp_path, "c", name)[0]
    assert re.fullmatch(r"tvmgen_\w{1,64}\.h", header.name, re.ASCII)
    assert f"{header.stem}_run(" in header.read_text()


def test_names_with_equal_c_identifier_are_refused(tmp_path):
    header = build_adder().export(tmp_path, name="kws-1")[0]
    expected = header.read_text()
    with pytest.raises(tvm_npu.Refusal, match="both become 'kws_1'"):
        build_adder("y").export(tmp_path, name="kws.1")
    assert header.read_text() == expected
