"""Time each way of calling tvm-npu on some models, and print a table.

    python scripts/interfaces.py MODEL...
    python scripts/interfaces.py MODEL... --compare CHECKOUT

The second form times only `tvm-npu compile` with the default options, beside another checkout's and beside Vela.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tabulate import tabulate

import tvm_npu
from tvm_npu.runtime.executor import generate_random_inputs

ACCELERATOR = "ethos-u55-128"
ROOT = Path(__file__).resolve().parents[1]
SMALL_MODEL = ROOT / "examples/shapes/shapes.tflite"


def measure_interfaces(model: Path, output_directory: str) -> dict[str, object]:
    row: dict[str, object] = {"Model": model.stem}

    def measure_call(title: str, action: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = action()
        row[title] = time.perf_counter() - start
        return result

    def measure_command(name: str, *flags: str) -> None:
        command_line = [sys.executable, "-m", "tvm_npu", name, str(model), "--accelerator-config", ACCELERATOR, *flags]
        measure_call(f"`tvm-npu {name}`", lambda: subprocess.run(command_line, check=True, capture_output=True))

    measure_command("compile", "--output-dir", output_directory)
    measure_command("verify")
    measure_command("explain")
    built = measure_call("`build`", lambda: tvm_npu.build(model, ACCELERATOR))
    [inputs] = generate_random_inputs(built.graph.inputs, runs=1, seed=0)
    measure_call("`run`", lambda: built.run(*inputs))
    measure_call("Notebook view", built._repr_html_)
    measure_call("`tvm.compile`", lambda: tvm.compile(tvm_npu.load(model), target=f"arm/{ACCELERATOR}"))
    return row


def measure_process(module: Sequence[str], checkout: Path, model: Path, bytecode_directory: str) -> float:
    """Return the wall time of a compiler's process, in seconds."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "PYTHONPYCACHEPREFIX": bytecode_directory}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as output_directory:
        command_line = [sys.executable, "-m", *module, str(model.resolve()), "--output-dir", output_directory]
        start = time.perf_counter()
        subprocess.run(command_line, check=True, capture_output=True, cwd=checkout, env=environment)
        return time.perf_counter() - start


def compare_compilers(models: Sequence[Path], checkout: Path, repeat_count: int, bytecode_directory: str) -> None:
    """Print each compiler's shortest time. Their runs alternate, so that a change in load affects all of them."""
    command = ("tvm_npu", "compile")
    compilers = {"This checkout": (command, ROOT), "The other": (command, checkout), "Vela": (("ethosu.vela",), ROOT)}

    def measure_compilers(model: Path) -> list[float]:
        return [measure_process(*compiler, model, bytecode_directory) for compiler in compilers.values()]

    measure_compilers(SMALL_MODEL)  # Caches the bytecode.
    rows = [np.min([measure_compilers(model) for _ in range(repeat_count)], axis=0) for model in models]
    current, other, vela = means = [statistics.geometric_mean(column) for column in zip(*rows, strict=True)]
    names = [*(model.stem for model in models), "Geomean"]
    print(tabulate([*rows, means], list(compilers), "pipe", showindex=names, floatfmt=".2f"))
    print(
        f"\nThis checkout is {other / current:.2f}x as fast as the other, and takes {current / vela:.2f}x Vela's time."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--compare", type=Path, metavar="CHECKOUT", help="the root of another checkout of tvm-npu")
    parser.add_argument("--repeat", type=int, default=3, help="runs of each compiler with --compare (default: 3)")
    args = parser.parse_args()
    if args.compare and not (args.compare / "tvm_npu").is_dir():
        parser.error(f"{args.compare} has no tvm_npu directory")
    with tempfile.TemporaryDirectory() as directory:
        if args.compare:
            return compare_compilers(args.models, args.compare.resolve(), args.repeat, directory)
        measure_interfaces(SMALL_MODEL, directory)  # Warm up, so that import time is excluded.
        print(tabulate([measure_interfaces(model, directory) for model in args.models], "keys", "pipe", floatfmt=".2f"))
    print(f"\nThe largest command took {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10} MiB.")


if __name__ == "__main__":
    main()
