"""The module attributes that describe the buffers of PrimFuncs of records, and the rewrite that relocates buffers."""

from collections.abc import Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

CONSTANTS = "constants"  # A list of (buffer name, bytes as a tensor), in order of first use.
ADDRESSES = "addresses"  # Maps a buffer name to its planned (region, byte offset).
POOL_SIZES = "pool_sizes"  # Maps the name of each writable region to its size in bytes.
CONSTANT_POOL = "constant_pool"  # The bytes of Region.CONSTANTS, as a tensor.


def get_prim_funcs(mod: tvm.IRModule) -> dict[str, tirx.PrimFunc]:
    return {variable.name_hint: function for variable, function in mod.functions.items()}


def relocate_buffers(function: tirx.PrimFunc, targets: Mapping[str, tuple[Any, int]]) -> tirx.PrimFunc:
    """Replace each buffer that `targets` names with a (pool buffer, byte offset), in addresses and parameters."""
    relocations = {buffer: targets[buffer.name] for buffer in function.params if buffer.name in targets}

    def relocate_load(load: Any) -> Any:
        if relocation := relocations.get(load.source):
            pool, offset = relocation
            return pool[offset + load.indices[0].value]
        return load

    body = tvm_ffi.structural_map(function.body, [(tvm.ir.TensorLoad, relocate_load)])
    parameters = dict.fromkeys(relocations.get(buffer, (buffer,))[0] for buffer in function.params)
    return tirx.PrimFunc(list(parameters), body, attrs=function.attrs)
