"""The Zephyr module's files, with stand-ins for Zephyr's build system."""

import re
import shutil
import subprocess

import pytest

from tests.deploy.firmware import needs_tools, run_gcc
from tests.models import build_model
from tests.samples import SHAPES

# A board like Corstone-300, whose chosen memories are the TCMs.
CMAKE_STAND_IN = """
cmake_minimum_required(VERSION 3.20)
function(zephyr_linker_sources location file)
  file(READ "${file}" content)
endfunction()
set(path_itcm /memory@0)
set(path_dtcm /memory@20000000)
macro(dt_chosen result keyword name)
  if("${name}" STREQUAL "zephyr,flash")
    set(${result} "${path_itcm}")
  else()
    set(${result} "${path_dtcm}")
  endif()
endmacro()
macro(dt_nodelabel result keyword name)
  set(${result} "${path_${name}}")
endmacro()
include(zephyr/tvmgen.cmake)
"""


@pytest.fixture(scope="module", name="module_directory")
def export_module(tmp_path_factory):
    directory = tmp_path_factory.mktemp("module")
    build_model(SHAPES.read_bytes(), "ethos-u65-256").export(directory)
    return directory


def read_defaults(directory):
    """Return the first default of each Kconfig symbol, which is the one for Corstone-300."""
    text = (directory / "zephyr" / "Kconfig").read_text()
    return dict(
        re.findall(r"^config (\w+)\n(?:\t(?:int|string) .*\n)?\t(?:default|def_bool) (\S+)", text, re.MULTILINE)
    )


def test_kconfig_requests_driver_heap(module_directory):
    assert read_defaults(module_directory)["HEAP_MEM_POOL_ADD_SIZE_TVMGEN"] == "512"


@needs_tools
def test_snippet_links_sections_outside_tcm(module_directory):
    defaults = read_defaults(module_directory)
    config = [f"-DCONFIG_{symbol}={value}" for symbol, value in defaults.items()]
    sections = [f"-D{symbol}={value}" for symbol, value in defaults.items() if symbol.endswith("_SECTION")]
    (module_directory / "board.ld").write_text("""
        MEMORY {
          ITCM : ORIGIN = 0x10000000, LENGTH = 512K
          DTCM : ORIGIN = 0x30000000, LENGTH = 512K
          ISRAM : ORIGIN = 0x31000000, LENGTH = 4M
          DDR4 : ORIGIN = 0x60000000, LENGTH = 256M
        }
        SECTIONS {
          .text : { *(.text*) *(.rodata*) } > ITCM
          .bss : { *(.bss*) } > DTCM
          #include "zephyr/tvmgen.ld"
        }
    """)
    assert run_gcc(module_directory, *config, "-E", "-P", "-xc", "board.ld", "-o", "linker.cmd") == ""
    link_flags = ["-nostdlib", "-Tlinker.cmd", "-Wl,--unresolved-symbols=ignore-all", "-o", "model.elf"]
    assert run_gcc(module_directory, *sections, *link_flags, "tvmgen_default.c", "tvmgen_default_data.c") == ""
    listing = subprocess.check_output(["arm-none-eabi-nm", module_directory / "model.elf"], text=True)
    symbols = re.findall(r"^(\w\w)\w+ (\w) tvmgen_default_(weights|npu_0|arena|cache)$", listing, re.MULTILINE)
    expected = {"weights": ("60", "R"), "npu_0": ("60", "R"), "arena": ("31", "b"), "cache": ("31", "b")}
    assert {name: (address_byte, kind) for address_byte, kind, name in symbols} == expected


@pytest.mark.skipif(not shutil.which("cmake"), reason="CMake is not installed")
@pytest.mark.parametrize(
    "overrides, expected_error",
    [
        ({}, None),
        ({"TVMGEN_ARENA_REGION": "DTCM"}, "CONFIG_TVMGEN_ARENA_REGION"),
        ({"TVMGEN_CONSTANTS_SECTION": ".rodata.tvm", "XIP": "y"}, "CONFIG_TVMGEN_CONSTANTS_REGION"),
        ({"TVMGEN_ARENA_SECTION": ".bss.noinit.tvm"}, "CONFIG_TVMGEN_ARENA_REGION"),
        ({"TVMGEN_ARENA_SECTION": ".bss.noinit.tvm", "TVMGEN_NPU_REACHES_TCM": "y"}, None),
        ({"TVMGEN_ARENA_SECTION": "application_section"}, None),
        ({"DCACHE": "y"}, "CONFIG_ETHOS_U_DCACHE"),
        ({"DCACHE": "y", "CACHE_MANAGEMENT": "y", "ETHOS_U_DCACHE": "y"}, None),
        ({"DCACHE": "y", "TVMGEN_CUSTOM_CACHE_MAINTENANCE": "y"}, None),
    ],
)
def test_cmake_rejects_unsafe_memory_config(module_directory, overrides, expected_error):
    config = {symbol: value.strip('"') for symbol, value in read_defaults(module_directory).items()} | overrides
    (module_directory / "stand_in.cmake").write_text(CMAKE_STAND_IN)
    command = ["cmake", *(f"-DCONFIG_{symbol}={value}" for symbol, value in config.items()), "-P", "stand_in.cmake"]
    result = subprocess.run(command, cwd=module_directory, capture_output=True, text=True)
    assert bool(result.returncode) == bool(expected_error), result.stderr
    assert (expected_error or "") in result.stderr
