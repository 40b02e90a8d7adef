"""The `tvm-npu` command."""
