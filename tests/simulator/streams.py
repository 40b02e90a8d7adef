"""Test streams for the simulator: compiled by Vela, assembled directly, or corrupted."""

import struct
import tempfile
from pathlib import Path

import numpy as np
from ethosu.vela import vela

from tir_passes.hardware.accelerator import HAS_PAYLOAD
from tir_passes.hardware.registry import ARCHITECTURES
from tvm_npu.simulator import RawNetwork
from tvm_npu.simulator.families import get_family

CODES = {
    name.removeprefix("NPU_").removeprefix("SET_"): code
    for family in map(get_family, ARCHITECTURES.values())
    for code, name in family.opcodes.items()
}


def compile_with_vela(model, directory, accelerator="ethos-u55-128", optimise="Performance", system=None):
    """Compile the .tflite bytes `model` with Vela's default core, and return the path of the raw .npz.

    `system` is (system configuration, memory mode).
    """
    system_config, memory_mode, *_ = system or ARCHITECTURES[accelerator].default_system
    path = Path(directory, "model.tflite")
    path.write_bytes(model)
    flags = {
        "--config": "Arm/vela.ini",
        "--accelerator-config": accelerator,
        "--system-config": system_config,
        "--memory-mode": memory_mode,
        "--optimise": optimise,
        "--output-format": "raw",
        "--output-dir": directory,
    }
    assert vela.main([str(path), *(f"{flag}={value}" for flag, value in flags.items())]) == 0
    return Path(directory, "model_vela.npz")


def build_vela_network(model, *args, **kwargs):
    with tempfile.TemporaryDirectory() as directory:
        return RawNetwork.load(compile_with_vela(model, directory, *args, **kwargs))


def encode_instruction(name, value):
    code = CODES[name.removeprefix("NPU_").removeprefix("SET_")]
    if code & HAS_PAYLOAD:
        return struct.pack("<HHI", code, value >> 32 & 0xFFFF, value & 0xFFFFFFFF)
    return struct.pack("<HH", code, value & 0xFFFF)


def patch_instruction(payload, instruction, value, name=None):
    """Return `payload` with a new `value`, or another command of equal length, at `instruction`."""
    encoded = encode_instruction(name or instruction.name, value)
    return payload[: instruction.offset] + encoded + payload[instruction.offset + len(encoded) :]


def assemble_payload(*commands, accelerator="ethos-u55-128"):
    """Build a driver payload. Each command is an ordered dict from instruction name to value."""
    body = b"".join(
        encode_instruction(*item) for command in (*commands, {"OP_STOP": 0xFFFF}) for item in command.items()
    )
    config = ["u55", "u65", "u85"].index(accelerator.split("-")[1]) << 28 | int(
        accelerator.split("-")[-1]
    ).bit_length() - 1
    return b"COP1" + struct.pack("<IIII", 1, config, 0, 2 | len(body) // 4 << 16) + body


def make_feature_map_registers(name, address, shape, element_bytes=1):
    """Return the registers of a dense, signed feature map in region 1."""
    h, w, c = shape
    precision = 1 | (element_bytes.bit_length() - 1) << (1 if name == "OFM" else 2)
    fields = {
        "REGION": 1,
        "BASE0": address,
        "PRECISION": precision,
        "STRIDE_Y": w * c * element_bytes,
        "STRIDE_X": c * element_bytes,
    }
    fields |= {"WIDTH0_M1": w - 1, "HEIGHT0_M1": h - 1, "HEIGHT1_M1": h - 1}
    return {f"{name}_{field}": value for field, value in fields.items()}


def _make_kernel_registers(source, target, shape, element_bytes):
    registers = make_feature_map_registers("IFM", source, shape, element_bytes) | make_feature_map_registers(
        "OFM", target, shape, element_bytes
    )
    for axis, extent, block in zip(("HEIGHT", "WIDTH", "DEPTH"), shape, (2, 4, 16), strict=True):
        registers |= {f"OFM_{axis}_M1": extent - 1, f"OFM_BLK_{axis}_M1": block - 1}
    limit = 128 if element_bytes == 1 else 32768
    return registers | {"ACTIVATION": 0, "ACTIVATION_MIN": -limit, "ACTIVATION_MAX": limit - 1, "BLOCKDEP": 0}


def make_copy(source, target, shape=(8, 4, 16), element_bytes=1, mode=0, **registers):
    """Return a 1x1 pooling in 2-row, 128-byte blocks, with a SHRAM partition for U55-32 to U55-128."""
    return (
        _make_kernel_registers(source, target, shape, element_bytes)
        | {"IFM_IB_END": 6, "AB_START": 6}
        | registers
        | {"OP_POOL": mode}
    )


def make_elementwise(mode, a, b, target, shape, element_bytes=4, scale=(1, 0), rounding=2, **registers):
    """Return an elementwise kernel for U55-128."""
    defaults = _make_kernel_registers(a, target, shape, element_bytes) | make_feature_map_registers(
        "IFM2", b, shape, element_bytes
    )
    defaults["OFM_PRECISION"] |= 1 << 8 | rounding << 14
    defaults |= {"OFM_SCALE": scale[0] | scale[1] << 32, "OPA_SCALE": 1, "OPB_SCALE": 1}
    return defaults | {"IFM2_IB_START": 10, "IFM_IB_END": 22, "AB_START": 22} | registers | {"OP_ELEMENTWISE": mode}


def make_dma(source, target, length, source_region=1, target_region=1, **registers):
    endpoints = {
        "DMA0_SRC_REGION": source_region,
        "DMA0_SRC": source,
        "DMA0_DST_REGION": target_region,
        "DMA0_DST": target,
    }
    return endpoints | {"DMA0_LEN": length} | registers | {"OP_DMA_START": 0}


def make_random_memory(region_bytes=4096):
    return dict(enumerate(np.random.default_rng(0).integers(0, 256, (2, region_bytes), np.uint8)))
