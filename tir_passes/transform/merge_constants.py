"""The MergeConstants pass: packs the constant buffers of all PrimFuncs into one pool."""

import numpy as np
import tvm

from tir_passes.hardware.accelerator import Region
from tir_passes.ir.records import declare_region
from tir_passes.transform.buffers import CONSTANT_POOL, CONSTANTS, get_prim_funcs, relocate_buffers


def merge_constants(mod: tvm.IRModule) -> tvm.IRModule:
    """Store equal constants once, in order of first use, which makes consecutive transfers read adjacent flash."""
    constants = {str(name): tensor.numpy().tobytes() for name, tensor in mod.attrs[CONSTANTS]}
    pool, offsets = bytearray(), {}
    for data in dict.fromkeys(constants.values()):
        offsets[data] = len(pool)
        pool += data
    pool_buffer = declare_region(Region.CONSTANTS, len(pool))
    targets = {name: (pool_buffer, offsets[data]) for name, data in constants.items()}
    functions = {name: relocate_buffers(function, targets) for name, function in get_prim_funcs(mod).items()}
    attrs = {key: value for key, value in mod.attrs.items() if key != CONSTANTS}
    return tvm.IRModule(functions, attrs | {CONSTANT_POOL: tvm.runtime.tensor(np.frombuffer(pool, np.uint8))})
