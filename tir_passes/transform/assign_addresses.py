"""The AssignAddresses pass: replaces each planned buffer with an offset into one of the NPU's regions."""

import tvm
from tvm import tirx

from tir_passes.hardware.accelerator import Region
from tir_passes.ir.records import declare_region
from tir_passes.transform.buffers import ADDRESSES, POOL_SIZES, get_prim_funcs, relocate_buffers


def assign_addresses(mod: tvm.IRModule) -> tvm.IRModule:
    pools = {name: declare_region(Region[name], int(size)) for name, size in mod.attrs[POOL_SIZES].items()}
    targets = {str(name): (pools[region], int(offset)) for name, (region, offset) in mod.attrs[ADDRESSES].items()}
    functions = {name: relocate_buffers(function, targets) for name, function in get_prim_funcs(mod).items()}
    return tvm.IRModule(functions, {key: value for key, value in mod.attrs.items() if key != ADDRESSES})


def move_state_into_arena(function: tirx.PrimFunc, state_offset: int, arena_bytes: int) -> tirx.PrimFunc:
    """Relocate Region.STATE to `state_offset` in an arena of `arena_bytes`, for formats without a state region."""
    arena = declare_region(Region.ARENA, arena_bytes)
    return relocate_buffers(function, {arena.name: (arena, 0), Region.STATE.name.lower(): (arena, state_offset)})
