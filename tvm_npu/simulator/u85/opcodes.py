"""The opcodes of Ethos-U85, as differences from those of Ethos-U55."""

from tvm_npu.simulator.vela import U55_OPCODES

_REMOVED = (0x10D, 0x123, 0x181, 0x18D, 0x40A0, 0x40A1)
_REGISTERS = {  # Each entry names consecutive opcodes.
    0x108: "IFM_BROADCAST",
    0x12A: "RESIZE_X_SCALE_N_M1 RESIZE_Y_SCALE_N_M1 RESIZE_X_OFFSET RESIZE_Y_OFFSET WEIGHT_FORMAT",
    0x134: "DMA0_IDX_REGION",
    0x4025: "IFM_SCALE IFM2_SCALE OP_SCALAR",
    0x4033: "DMA0_SRC_STRIDE0 DMA0_SRC_STRIDE1 DMA0_DST_STRIDE0 DMA0_DST_STRIDE1 DMA0_IDX DMA0_IDX_MAX DMA0_IDX_SKIP1",
    0x4092: "WEIGHT2_BASE WEIGHT2_LENGTH WEIGHT3_BASE WEIGHT3_LENGTH RESIZE_X RESIZE_Y",
}

U85_OPCODES = (
    {code: name for code, name in U55_OPCODES.items() if code not in _REMOVED}
    | {code: f"NPU_SET_{name}" for first, names in _REGISTERS.items() for code, name in enumerate(names.split(), first)}
    | {0x7: "NPU_OP_RESIZE", 0x4100: "NPU_OP_BRANCH"}
)
