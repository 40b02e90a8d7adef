"""Disassembly of a command stream into human-readable records."""

from typing import NamedTuple

from tir_passes.hardware.accelerator import ELEMENTWISE, Op
from tvm_npu.simulator.commands import ActivationFunction, Dma, Kernel, Wait
from tvm_npu.simulator.decoder import decode_payload, iterate_instructions
from tvm_npu.simulator.families import get_family
from tvm_npu.simulator.memory import FeatureMap


class Instruction(NamedTuple):
    offset: int  # in the payload
    name: str
    value: int  # with a payload word, the parameter is in bits 32 and up


class Listing(NamedTuple):
    """One command, numbered as in error messages and in the performance trace."""

    number: int
    name: str  # the kernel's operation, dma, dma_wait or kernel_wait
    fields: dict[str, str]  # The effective parameters, including those of earlier register writes.
    instructions: tuple[Instruction, ...]  # The register writes since the previous command, then the command word.


def disassemble(payload: bytes) -> list[Listing]:
    architecture, commands = decode_payload(payload)
    opcodes = get_family(architecture).opcodes
    return [
        Listing(
            number,
            action.name,
            _describe_action(action),
            tuple(
                Instruction(offset, opcodes[code], value)
                for offset, code, value in iterate_instructions(payload, start, end, opcodes)
            ),
        )
        for number, (action, start, end) in enumerate(commands)
    ]


def _describe_action(action: Kernel | Dma | Wait) -> dict[str, str]:
    if isinstance(action, Wait):
        return {"outstanding": str(action.outstanding)}
    if isinstance(action, Dma):
        fields = {"source": str(action.source.span), "target": str(action.target.span), "bytes": str(action.byte_count)}
        if action.indices:
            fields["target indices" if action.indices.is_scatter else "source indices"] = str(action.indices.area.span)
        return fields
    head, *members = action.members
    fields = _describe_kernel(head)
    for position, member in enumerate(members, 1):
        descriptions = (f"{name}: {value}" for name, value in _describe_kernel(member).items() if "block" not in name)
        fields[f"chained {position}"] = f"{member.name} ({'; '.join(descriptions)})"
    return fields


def _describe_kernel(kernel: Kernel) -> dict[str, str]:
    shape, output = kernel.shape, kernel.output
    fields = {
        name: _describe_feature_map(feature_map)
        for name, feature_map in (("ifm", kernel.ifm), ("ifm2", kernel.ifm2), ("ofm", kernel.ofm))
        if feature_map
    }
    fields |= kernel.describe_operands()
    if shape.op not in ELEMENTWISE and shape.op != Op.RESIZE:
        fields |= {
            "window": _format_extents(shape.window),
            "stride": _format_extents(shape.stride),
            "dilation": _format_extents(shape.dilation),
        }
        fields["padding"] = "top {}, left {}, bottom {}, right {}".format(*shape.pad_before, *kernel.pad_after)
    if shape.upscale:
        fields["upscale"] = shape.upscale.name.lower()
    if kernel.weights:
        fields["weights"] = "; ".join(str(area.span) for area in kernel.weights)
        fields["traversal"] = "part kernel first" if shape.is_part_kernel_first else "depth first"
    if kernel.scales:
        fields["scales"] = "; ".join(str(area.span) for area in kernel.scales)
    if output.scale:
        fields["scale"] = f"{output.scale.multiplier} >> {output.scale.shift}"
    fields["rounding"] = output.rounding.name.lower()
    if output.clamp:
        fields["clamp"] = "{} to {}".format(*output.clamp)
    if output.function != ActivationFunction.NONE:
        fields["activation"] = f"table in {output.lut.span}" if output.lut else output.function.name.lower()
    return fields | {"block": _format_extents(shape.block), "blockdep": str(kernel.block_dependency)}


def _format_extents(values: tuple[int, ...]) -> str:
    return "x".join(map(str, values))


def _describe_feature_map(feature_map: FeatureMap) -> str:
    spans = "; ".join(str(area.span) for area in feature_map.footprint)
    return (
        f"{_format_extents(feature_map.shape)} {feature_map.dtype} "
        f"{'NHCWB16' if feature_map.is_nhcwb16 else 'NHWC'}, zero point {feature_map.zero_point}, in {spans}"
    )
