"""Entry point of `python -m tvm_npu`, which is equivalent to `tvm-npu`."""

from tvm_npu.cli.main import run_process

run_process()
