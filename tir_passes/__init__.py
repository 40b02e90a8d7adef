"""Lowering of NPU layers to TIR: hardware description, cascader, memory planner and serial records."""
