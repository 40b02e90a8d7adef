"""Patches registers that Vela's API omits or sets incorrectly, and removes redundant writes."""

from collections.abc import Iterator, Sequence

from tir_passes.hardware.accelerator import HAS_PAYLOAD, Op
from tir_passes.hardware.u55.config import MAX_BLOCK_DEPENDENCY
from tir_passes.ir.records import Compute, Convolution, Elementwise, FeatureMap, Operation, Pooling
from tir_passes.support.integer_math import ceil_div
from tvm_npu.codegen.block_dependency import compute_block_dependency
from tvm_npu.codegen.spans import get_feature_map_ranges, has_overlap
from tvm_npu.codegen.u55.vela import get_opcode

_Command = tuple[int, ...]  # one word, or two
_Registers = dict[int, _Command]  # by code

_START_CODES = {get_opcode(f"NPU_OP_{name}") for name in ("CONV", "DEPTHWISE", "POOL", "ELEMENTWISE", "DMA_START")}
_CONTROL_CODES = {get_opcode(f"NPU_OP_{name}") for name in ("DMA_WAIT", "KERNEL_WAIT", "STOP")}
_OFM_SCALE, _OPA_SCALE, _OPB_SCALE, _IFM_PRECISION, _BLOCKDEP = (
    get_opcode(f"NPU_SET_{name}") for name in ("OFM_SCALE", "OPA_SCALE", "OPB_SCALE", "IFM_PRECISION", "BLOCKDEP")
)
_DMA_REGISTERS = {get_opcode(f"NPU_SET_DMA0_{name}") for name in ("SRC_REGION", "SRC", "DST_REGION", "DST", "LEN")}
_ACTIVATION = get_opcode("NPU_SET_ACTIVATION")
_WRAP_BASE_REGISTERS = {name: get_opcode(f"NPU_SET_{name.upper()}_BASE2") for name in ("ifm", "ifm2", "ofm")}
_MAX_VELA_JOB_EXTENT = 32  # Vela's API ignores a window's further rows. Vela's default core counts them in the job.


def patch_register_writes(words: Sequence[int], operations: Sequence[Operation]) -> list[int]:
    """Return the patched form of `words`, which is Vela's command stream for `operations`."""
    kernel_registers: _Registers = {}  # The register state of Vela's stream.
    dma_registers: _Registers = {}
    written: _Registers = {}  # The register state of the patched stream.
    result: list[int] = []
    waits: list[int] = []
    records, previous = iter(operations), None
    for code, command in _iterate_commands(words):
        if code in _CONTROL_CODES:
            waits += command
        elif code not in _START_CODES:
            (dma_registers if code in _DMA_REGISTERS else kernel_registers)[code] = command
        else:
            record, required = next(records), dma_registers
            if isinstance(record, Compute):
                required = (
                    kernel_registers
                    | _compute_overrides(record, previous, kernel_registers)
                    | _keep_unused_tile_bases(record, written)
                )
                previous = record
            for register, value in required.items():
                if written.get(register) != value:
                    written[register] = value
                    result += value
            result += (*waits, *command)
            waits = []
    return result + waits


def _iterate_commands(words: Sequence[int]) -> Iterator[tuple[int, _Command]]:
    stream = iter(words)
    for word in stream:
        yield word & 0xFFFF, (word, next(stream)) if word & HAS_PAYLOAD else (word,)


def _keep_unused_tile_bases(record: Compute, written: _Registers) -> _Registers:
    """Return the current base addresses of the tiles that `record` does not access, to avoid writes."""
    unused = (
        register
        for name, register in _WRAP_BASE_REGISTERS.items()
        if not getattr(getattr(record, name, None), "wrap_address", None)
    )
    return {register: written[register] for register in unused if register in written}


def _compute_overrides(record: Compute, previous: Compute | None, vela_registers: _Registers) -> _Registers:
    overrides: _Registers = {}
    if previous:
        blockdep = _select_blockdep(previous, record, vela_registers[_BLOCKDEP][0] >> 16)
        overrides[_BLOCKDEP] = (_BLOCKDEP | blockdep << 16,)
    if record.activation.builtin_activation:  # For a built-in activation, the API would override the scale.
        overrides[_ACTIVATION] = (_ACTIVATION | record.activation.builtin_activation << 16,)
    if not isinstance(record, Elementwise):
        return overrides
    # The API derives these scales from real ones in float32, or fixes them at 1.
    if record.op in (Op.LRELU, Op.ABS):
        overrides[_OFM_SCALE] = (_OFM_SCALE | record.rescale.shift << 16, record.rescale.multiplier)
    if record.op in (Op.ADD, Op.SUB):
        a, b, rescaled = record.operands
        overrides[_OPA_SCALE] = (_OPA_SCALE | a.shift << 16, a.multiplier)
        overrides[_OPB_SCALE] = (_OPB_SCALE, 0 if rescaled else b)
        overrides[_IFM_PRECISION] = (vela_registers[_IFM_PRECISION][0] | rescaled << 24,)
    return overrides


def _select_blockdep(first: Compute, second: Compute, vela_blockdep: int) -> int:
    """Return the larger of two safe values.

    Vela's API counts the jobs within a block, but enlarges each job's input: to whole micro-blocks, by the padding and,
    in a depthwise convolution or a pooling, to all channels.
    """
    blockdep = vela_blockdep and min(vela_blockdep, _get_max_trusted_blockdep(first, second))
    # Where there are no reserved banks, the buffers of `second` may overwrite the LUT of `first`.
    if blockdep == MAX_BLOCK_DEPENDENCY or first.activation.lut_slot is not None or isinstance(second, Elementwise):
        return blockdep
    return max(blockdep, compute_block_dependency(first, second, (), MAX_BLOCK_DEPENDENCY))


def _get_max_trusted_blockdep(first: Compute, second: Compute) -> int:
    """Return the number of jobs of `second` for which Vela's BLOCKDEP is correct. It mishandles the cases below."""
    inputs = [
        feature_map
        for feature_map in (second.ifm, getattr(second, "ifm2", None))
        if isinstance(feature_map, FeatureMap)
    ]
    dependent_inputs = [
        feature_map
        for feature_map in inputs
        if has_overlap(get_feature_map_ranges(feature_map), get_feature_map_ranges(first.ofm))
    ]
    if not dependent_inputs:
        return MAX_BLOCK_DEPENDENCY
    written = first.ofm
    if second.op == Op.REDUCE_SUM or min(written.stride_y, written.stride_x) < 0:
        return 0
    if any(
        feature_map.shape == written.shape and feature_map.addressing != written.addressing
        for feature_map in dependent_inputs
    ):
        return 0
    if not isinstance(second, Convolution | Pooling):
        return MAX_BLOCK_DEPENDENCY
    if second.kernel.upscale or max(second.kernel.extent) > _MAX_VELA_JOB_EXTENT:
        return 0
    # Vela uses the right padding as the top padding, which is wrong after the first row of blocks.
    if second.ofm.height > second.block.height and second.padding.top != second.padding.right:
        return int(ceil_div(second.ofm.width, second.block.width) * ceil_div(second.ofm.depth, second.block.depth))
    return MAX_BLOCK_DEPENDENCY
