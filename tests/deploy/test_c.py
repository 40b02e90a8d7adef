"""The C sources and their build files."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.deploy.firmware import (
    EXAMPLE_DIRECTORY,
    STUB_DRIVER_DIRECTORY,
    STUB_DRIVER_SOURCES,
    assert_builds_cleanly,
    link_application,
    needs_tools,
    run_firmware,
    run_gcc,
)
from tests.models import TfliteBuilder, build_model
from tests.samples import SHAPES, make_cpu_fallback_model, make_stateful_model, save_model
from tir_passes.hardware.registry import get_architecture
from tvm_npu import Refusal
from tvm_npu.deploy import qemu

MEMBER_NAMES = {  # Maps each tensor name to its expected struct member.
    "serving_default_x:0": "serving_default_x_0",
    "serving_default/X/0": "serving_default_X_0_1",
    "0": "t_0",
    "class": "t_class",
    "NULL": "t_NULL",
    "workspace": "workspace_1",
    "größe": "gr__e",
    '*/ "quoted" ??/\n#error \\': "t_____quoted_______error__",
}


@pytest.fixture(scope="module")
def shapes_build():
    return build_model(SHAPES.read_bytes())


@needs_tools
def test_tensor_names_become_valid_struct_members(tmp_path):
    builder = TfliteBuilder()
    inputs = [builder.add_input((1, 4), name=name) for name in MEMBER_NAMES]
    joined = builder.add_op("CONCATENATION", inputs, builder.add_tensor((1, 4 * len(MEMBER_NAMES))), axis=1)
    build_model(
        builder.serialize_model(
            builder.add_op(
                "DEQUANTIZE", [joined], builder.add_tensor(builder.get_shape(joined), "float32", name="/* \\\n*/")
            )
        )
    ).export(tmp_path, name="9lives")
    assert_builds_cleanly(tmp_path, "9lives")
    members = "".join(f"  void* {member};\n" for member in MEMBER_NAMES.values())
    assert f"struct tvmgen_9lives_inputs {{\n{members}}};" in (tmp_path / "tvmgen_9lives.h").read_text()


@needs_tools
@pytest.mark.parametrize(
    "accelerator, options, flags, expected_error",
    [
        ("ethos-u55-128", {}, [], None),
        ("ethos-u55-128", {}, ["-DNPU_REGIONCFG_1=3"], "-DNPU_REGIONCFG_1=0"),
        ("ethos-u55-128", {}, ["-DNPU_REGIONCFG_3=2"], "state on port AXI0"),
        ("ethos-u55-128", {}, ["-DETHOSU65"], "--accelerator-config"),
        ("ethos-u55-128", {}, ["-DTVMGEN_CACHE_LINE=8"], "at least 16"),
        ("ethos-u55-128", {"memory_mode": "Sram_Only"}, [], "-DNPU_REGIONCFG_0=0"),
        ("ethos-u55-128", {"memory_mode": "Sram_Only"}, ["-DNPU_REGIONCFG_0=1", "-DNPU_QCONFIG=1"], None),
        ("ethos-u85-256", {}, ["-DETHOSU85"], None),
        ("ethos-u85-256", {}, ["-DETHOSU55"], "--accelerator-config"),
        ("ethos-u85-256", {"memory_mode": "Dedicated_Sram"}, ["-DETHOSU85"], "-DNPU_REGIONCFG_1=2"),
        ("ethos-u65-256", {}, ["-DETHOSU65"], None),
        ("ethos-u65-256", {"memory_mode": "Shared_Sram"}, [], "-DNPU_REGIONCFG_1=0"),
        ("ethos-u65-256", {"memory_mode": "Shared_Sram"}, ["-DTVMGEN_CUSTOM_REGION_CONFIG"], None),
    ],
)
def test_memory_mode_must_match_driver_configuration(tmp_path, accelerator, options, flags, expected_error):
    build_model(make_stateful_model(), accelerator, **options).export(tmp_path)
    errors = run_gcc(tmp_path, "-std=c99", "-fsyntax-only", *flags, "tvmgen_default.c")
    assert expected_error in errors if expected_error else errors == ""


def measure_section_sizes(directory, *flags):
    sources = ["tvmgen_default.c", "tvmgen_default_data.c"]
    assert run_gcc(directory, "-Os", *flags, "-nostdlib", "-r", *sources, "-o", "model.o") == ""
    listing = subprocess.check_output(["arm-none-eabi-size", "-A", directory / "model.o"], text=True)
    rows = [line.split() for line in listing.splitlines()[2:]]
    return {row[0]: int(row[1]) for row in rows if len(row) == 3 and row[0] not in (".comment", ".ARM.attributes")}


@needs_tools
def test_generated_code_overhead_is_small(tmp_path, shapes_build):
    shapes_build.export(tmp_path)
    sizes = measure_section_sizes(tmp_path)
    ram = sum(size for name, size in sizes.items() if name.startswith((".bss", ".data")))
    assert 0 < sum(sizes.values()) - ram - shapes_build.report["flash_bytes"] < 1000
    assert 0 <= ram - shapes_build.report["sram_bytes"] < 64


@needs_tools
def test_sections_and_pools_are_configurable(tmp_path, shapes_build):
    shapes_build.export(tmp_path)
    assert {".rodata.tvm", ".bss.noinit.tvm"} < set(measure_section_sizes(tmp_path))
    renamed = ['-DTVMGEN_CONSTANTS_SECTION="mram"', '-DTVMGEN_ARENA_SECTION="sram1"', "-DTVMGEN_CACHE_LINE=4096"]
    sizes = measure_section_sizes(tmp_path, *renamed)
    assert sizes["mram"] >= shapes_build.report["flash_bytes"]
    assert sizes["sram1"] == -(-shapes_build.report["sram_bytes"] // 4096) * 4096
    assert ".bss.noinit.tvm" not in measure_section_sizes(tmp_path, "-DTVMGEN_DEFAULT_EXTERNAL_WORKSPACE")


@needs_tools
def test_bad_arguments_and_driver_errors_are_returned(tmp_path):
    builder = TfliteBuilder()
    a, b = builder.add_input((1, 32), name="a"), builder.add_input((1, 32), name="b")
    built = build_model(builder.serialize_model(builder.add_op("ADD", [a, b], builder.add_tensor((1, 32), name="sum"))))
    built.export(tmp_path)
    main = """
        #include <stdio.h>
        #include "tvmgen_default.h"
        __attribute__((aligned(32), section(".bss.noinit.tvm")))
        static uint8_t sram[TVMGEN_DEFAULT_WORKSPACE_SIZE + 16];
        __attribute__((aligned(32))) static uint8_t tcm[TVMGEN_DEFAULT_WORKSPACE_SIZE];
        static int8_t a[32], b[32], sum[32];

        static void run(struct tvmgen_default_inputs inputs, void* arena) {
          struct tvmgen_default_workspace_pools pools = {arena, NULL};
          printf("%d ", (int)tvmgen_default_run(&inputs, &(struct tvmgen_default_outputs){sum}, &pools, NULL));
        }

        int main(void) {
          struct tvmgen_default_inputs own = {a, b};
          struct tvmgen_default_workspace_pools pools = {sram, NULL};
          struct tvmgen_default_inputs mapped = tvmgen_default_map_inputs(&pools);
          run(own, sram);
          run((struct tvmgen_default_inputs){a, mapped.b}, sram);
          run(own, tcm);
          run(own, sram + 16);
          run((struct tvmgen_default_inputs){a, NULL}, sram);
          run((struct tvmgen_default_inputs){mapped.b, mapped.a}, sram);
        }
    """
    sources = ["-DTVMGEN_DEFAULT_EXTERNAL_WORKSPACE", "tvmgen_default.c", "tvmgen_default_data.c"]
    image = link_application(tmp_path, main, *sources)
    assert run_firmware(image, built.program.system.architecture).split() == ["0", "0", "-1", "-22", "-22", "-22"]
    assert run_firmware(image, get_architecture("ethos-u55-64")).split()[:2] == ["-1", "-1"]


@needs_tools
@pytest.mark.skipif(not shutil.which("cmake"), reason="CMake is not installed")
def test_cmake_example_builds_and_classifies_square(tmp_path, shapes_build):
    model, driver = tmp_path / "a model", tmp_path / "driver"
    shapes_build.export(model)
    build_model(make_cpu_fallback_model()).export(model, name="second")
    shutil.copytree(STUB_DRIVER_DIRECTORY, driver)
    (driver / "CMakeLists.txt").write_text(
        f"add_library(ethosu_core_driver {' '.join(path.name for path in STUB_DRIVER_SOURCES)})\n"
        "target_include_directories(ethosu_core_driver PUBLIC .)\n"
    )
    subprocess.run(
        ["cmake", "-S", EXAMPLE_DIRECTORY, "-B", tmp_path, f"-DMODEL_DIR={model}", f"-DDRIVER_DIR={driver}"], check=True
    )
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    assert (tmp_path / "model" / "libtvmgen_second.a").is_file()
    lines = run_firmware(tmp_path / "shapes.elf", shapes_build.program.system.architecture).splitlines()
    scores = {name: int(score.rstrip("%")) for name, score in map(str.split, lines)}
    assert max(scores, key=scores.get) == "square"


def test_cmsis_layer_and_zephyr_module_reference_existing_files(tmp_path, shapes_build):
    shapes_build.export(tmp_path, name="on")
    layer = yaml.safe_load((tmp_path / "tvmgen_on.clayer.yml").read_text())["layer"]
    assert {entry["file"] for entry in layer["groups"][0]["files"]} == {path.name for path in tmp_path.glob("*.[ch]")}
    module = yaml.safe_load((tmp_path / "zephyr" / "module.yml").read_text())["build"]
    assert (tmp_path / module["cmake"] / "CMakeLists.txt").is_file()
    assert (tmp_path / module["kconfig"]).is_file()


def test_user_build_file_is_not_overwritten(tmp_path, shapes_build):
    (tmp_path / "CMakeLists.txt").write_text("project(mine)")
    with pytest.raises(Refusal, match="not from tvm-npu"):
        shapes_build.export(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["project(mine)"]


def test_output_is_independent_of_hash_seed(tmp_path):
    model = save_model(tmp_path, make_cpu_fallback_model())
    script = "import sys, tvm_npu\nfor f in ('c', 'mlf', 'tflite'): tvm_npu.build(sys.argv[1]).export(sys.argv[2], f)"
    outputs = []
    for seed in "12":
        directory = tmp_path / seed
        subprocess.run(
            [sys.executable, "-c", script, model, directory], env=os.environ | {"PYTHONHASHSEED": seed}, check=True
        )
        outputs.append(
            {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
        )
    assert outputs[0] == outputs[1]


def test_missing_tools_error_lists_packages(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Refusal, match="apt-get install gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm"):
        qemu.require_tools()


def test_clang_search_skips_old_versions(monkeypatch, tmp_path):
    def install_program(name, version):
        (tmp_path / name).write_text(f"#!/bin/sh\necho {version}\n")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    install_program("clang", "14.0.6")
    install_program("clang-format-20", "20.1.0")
    with pytest.raises(Refusal, match="version 18 or later"):
        qemu.get_compiler_command("clang")
    install_program("clang-18", "18.1.8")
    assert qemu.find_clang() == str(tmp_path / "clang-18")
