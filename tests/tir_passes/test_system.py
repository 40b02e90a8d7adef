import configparser
import itertools
from importlib.metadata import distribution

import pytest

import tvm_npu
from tests.samples import SHAPES
from tir_passes.hardware import config_files
from tir_passes.hardware.system import load_system
from tir_passes.support.errors import Refusal

VENDOR_INI = """\
; Système de référence, © a vendor
[System_Config.Base]
core_clock=400e6
axi0_port=Sram
axi1_port=OffChipFlash
Sram_clock_scale=1.0
Sram_burst_length=32
OffChipFlash_clock_scale=0.25
OffChipFlash_read_latency=64

[System_Config.Slow]
inherit=System_Config.Base
OffChipFlash_clock_scale = 0.03125 ; a serial flash

[Memory_Mode.Shared]
const_mem_area=Axi1
arena_mem_area=Axi0
cache_mem_area=Axi0
arena_cache_size=6000
"""


def write_vendor_config(directory, text=VENDOR_INI, encoding="utf-8", newline="\n", name="Slow"):
    (directory / "vendor.ini").write_text(text, encoding, newline=newline)
    return {"config": directory / "vendor.ini", "system_config": name, "memory_mode": "Shared"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_config_accepts_windows_encodings_and_newlines(tmp_path, encoding):
    system = load_system("ethos-u55-128", **write_vendor_config(tmp_path, encoding=encoding, newline="\r\n"))
    assert (system.clock_hz, system.constants.bytes_per_cycle, system.constants.read_latency) == (400e6, 0.25, 64)


def test_config_sets_bandwidth_and_default_sram_budget(tmp_path):
    slow, fast = (tvm_npu.build(SHAPES, **write_vendor_config(tmp_path, name=name)).report for name in ("Slow", "Base"))
    assert slow["cycles"] > fast["cycles"] and max(slow["sram_bytes"], fast["sram_bytes"]) <= 6000
    assert tvm_npu.build(SHAPES, sram_budget=64000, **write_vendor_config(tmp_path)).report["sram_bytes"] > 6000


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Config.Slow]", "Config.Lazy]", r"no section \[System_Config.Slow\]\. For --system-config it has: Base, Lazy"),
        ("inherit=System_Config.Base", "inherit=System_Config.Slow", "inherits from itself"),
        ("0.03125", "0,03125", "OffChipFlash_clock_scale is '0,03125'"),
        ("axi1_port=OffChipFlash", "axi1_port=Nand", "axi1_port is 'Nand'. Use one of: Sram, Dram"),
        ("arena_mem_area=Axi0", "arena_mem_area=Axi1", "arena on the AXI1 port, which is read-only"),
        ("cache_mem_area=Axi0", "cache_mem_area=Axi1", "cache on the AXI1 port, which is read-only"),
        ("axi0_port=Sram", "axi0_port=OffChipFlash", "puts the arena in OffChipFlash"),
        ("arena_cache_size", "arena_cache_sise", "unknown key 'arena_cache_sise'. Change it to arena_cache_size"),
        ("Sram_burst_length", "Sram_burst", r"\[System_Config.Base\] has the unknown key 'sram_burst'"),
        ("[System_Config.Base]", "", "is not a valid .ini file"),
    ],
)
def test_invalid_config_is_refused_with_cause(tmp_path, old, new, message):
    with pytest.raises(Refusal, match=message):
        load_system(**write_vendor_config(tmp_path, VENDOR_INI.replace(old, new)))


def describe_system(*arguments):
    try:
        return load_system(*arguments)
    except Refusal:
        return None


def test_default_sections_equal_vela_5_3():
    vela = distribution("ethos-u-vela")
    if not vela.version.startswith("5.3."):
        pytest.skip("The built-in figures are those of Vela 5.3.")
    path = vela.locate_file("ethosu/config_files/Arm/vela.ini")
    parser = configparser.ConfigParser()
    parser.read(path)
    assert config_files.ConfigFiles(None).parser.sections() == parser.sections()
    systems, modes = ([s.split(".")[1] for s in parser.sections() if s.startswith(kind)] for kind in ("Sys", "Mem"))
    for names in itertools.product(systems, modes):
        assert describe_system("ethos-u65-256", None, *names) == describe_system("ethos-u65-256", path, *names)


def test_installed_vela_supplies_vendor_files_but_not_defaults(tmp_path, monkeypatch):
    expected = load_system()
    for name in ("Arm/vela.ini", "Vendor/board.ini"):
        path = tmp_path / "ethosu/config_files" / name
        path.parent.mkdir(parents=True)
        path.write_text(VENDOR_INI, "utf-8")
    (tmp_path / "ethos_u_vela-5.9.dist-info").mkdir()
    (tmp_path / "ethos_u_vela-5.9.dist-info/METADATA").write_text("Name: ethos-u-vela\nVersion: 5.9\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_system() == load_system(config="Arm/vela.ini") == expected
    assert load_system("ethos-u55-128", "Vendor/board.ini", "Base", "Shared").clock_hz == 400e6


def test_local_two_component_path_takes_precedence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Refusal, match="no configuration file"):
        load_system(config="./Arm/vela.ini")
    (tmp_path / "Arm").mkdir()
    (tmp_path / "Arm/vela.ini").write_text(VENDOR_INI, "utf-8")
    assert load_system("ethos-u55-128", "Arm/vela.ini", "Base", "Shared").clock_hz == 400e6


def test_files_merge_by_key_and_inherit_across_files(tmp_path):
    path = tmp_path / "extra.ini"
    path.write_text(
        "[Memory_Mode.Small]\n  inherit=Memory_Mode.Shared_Sram\n    arena_cache_size=4096 # bytes\n"
        "[Memory_Mode.Shared_Sram]\narena_cache_size=8192\n"
        "[System_Config.Ethos_U55_High_End_Embedded]\ncore_clock=1e6\n"
    )
    for config, clock_hz in (([path, "Arm/vela.ini"], 500e6), ([path, "Arm/vela.ini", path], 1e6)):
        system = load_system(config=config)
        assert (system.sram_limit, system.clock_hz, system.constants) == (8192, clock_hz, load_system().constants)
        assert load_system(config=config, memory_mode="Small").sram_limit == 4096


def test_absent_keys_take_vela_defaults(tmp_path):
    system = load_system(**write_vendor_config(tmp_path, "[System_Config.Slow]\n[Memory_Mode.Shared]\n"))
    assert (system.clock_hz, system.arena, system.sram_limit) == (1, ("Sram", 0, 8, 1, 0, 0), None)
    assert system.has_constants_in_sram


@pytest.mark.parametrize(
    ("accelerator", "mode"), [("ethos-u55-64", "Shared_Sram"), ("ethos-u65-256", "Dedicated_Sram_384KB")]
)
def test_internal_default_selects_vela_defaults(accelerator, mode):
    expected = load_system(accelerator, memory_mode=mode)
    assert load_system(accelerator, None, "internal-default", "internal-default") == expected


def test_u55_refuses_dedicated_sram():
    with pytest.raises(Refusal, match="AXI1"):
        load_system("ethos-u55-128", None, "Ethos_U65_High_End", "Dedicated_Sram")
