"""Count the CPU operators that tvm-npu and Vela leave in each model, and verify tvm-npu's build.

    python scripts/sequence_models/compare.py MODEL... [--accelerators ethos-u55-128 ethos-u85-256]

The conversions of a model's float inputs and outputs are not counted. A `.pt2` file needs the extra `executorch`.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from tabulate import tabulate

import tvm_npu
from tvm_npu.frontends.tflite import file
from tvm_npu.verification import verify

COLUMNS = ("Model", "NPU", "CPU operators", "Vela's CPU operators", "Cycles", "SRAM (bytes)", "verify")
RUN_COUNT = 2


def list_tflite_fallbacks(path: Path, accelerator: str) -> list[str]:
    """Return the CPU operators in all subgraphs of Vela's output. Those in a loop count once."""
    with tempfile.TemporaryDirectory() as directory:
        flags = [f"--accelerator-config={accelerator}", f"--output-dir={directory}"]
        subprocess.run([sys.executable, "-m", "ethosu.vela", path, *flags], check=True, capture_output=True)
        model = file.parse_model(Path(directory, f"{path.stem}_vela.tflite").read_bytes())
    main, codes = model.subgraphs[0], []
    for subgraph in model.subgraphs:
        for operator in subgraph.operators:
            code = file.get_operator_code(model, operator)
            is_input_conversion = code == "QUANTIZE" and operator.inputs[0] in main.inputs
            is_output_conversion = code == "DEQUANTIZE" and operator.outputs[0] in main.outputs
            if "ethos-u" not in code and not (subgraph is main and (is_input_conversion or is_output_conversion)):
                codes.append(code)
    return codes


def list_executorch_fallbacks(path: Path, accelerator: str) -> list[str]:
    import torch
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
    from executorch.exir import to_edge_transform_and_lower

    partitioner = EthosUPartitioner(EthosUCompileSpec(accelerator))
    edge = to_edge_transform_and_lower(torch.export.load(path), partitioner=[partitioner])
    program, codes = edge.exported_program(), []
    input_names, output_names = program.graph_signature.user_inputs, program.graph_signature.user_outputs
    for node in program.graph.nodes:
        code = getattr(node.target, "__name__", "")
        if node.op != "call_function" or code in ("executorch_call_delegate", "getitem"):
            continue
        is_input_conversion = ".quantize_per" in code and node.args[0].name in input_names
        if not (is_input_conversion or (".dequantize_per" in code and node.name in output_names)):
            codes.append(code)
    return codes


def describe_vela_fallbacks(path: Path, accelerator: str) -> str:
    list_fallbacks = {".tflite": list_tflite_fallbacks, ".pt2": list_executorch_fallbacks}.get(path.suffix)
    if list_fallbacks is None:
        return "cannot read it"
    try:
        codes = list_fallbacks(path, accelerator)
    except Exception as error:  # Any failure of the other compiler is a result.
        print(f"{path.name}: {getattr(error, 'stdout', None) or error}", file=sys.stderr)
        return "fails"
    print(f"{path.name}: Vela leaves {dict(Counter(codes))}", file=sys.stderr)
    return str(len(codes))


def compare_model(path: Path, accelerator: str) -> list[object]:
    built = tvm_npu.build(path, accelerator, integer_io=True)
    report, result = built.report, verify(built, path, count=RUN_COUNT)
    counts = len(report["cpu_ops"]), describe_vela_fallbacks(path, accelerator)
    status = "passes" if result.is_exact else str(result)
    return [path.name, accelerator, *counts, report["cycles"], report["sram_bytes"], status]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--accelerators", nargs="+", default=["ethos-u55-128", "ethos-u85-256"])
    arguments = parser.parse_args()
    rows = []
    for path in arguments.models:
        for accelerator in arguments.accelerators:
            rows.append(compare_model(path, accelerator))
            print(*rows[-1], file=sys.stderr)
    print(tabulate(rows, COLUMNS, "pipe", intfmt=","))


if __name__ == "__main__":
    main()
