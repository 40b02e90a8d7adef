"""Compare tvm-npu with ExecuTorch and Vela on torchvision's networks, with random weights.

    python scripts/benchmark_pytorch.py WORK_DIR [--verify]

This needs the extra `executorch` and torchvision. WORK_DIR keeps each quantized network and Vela's .pte between runs.
"""

import argparse
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import torchvision
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.exir import to_edge_transform_and_lower
from tabulate import tabulate

import tvm_npu
from tests.pytorch.programs import quantize_module
from tests.pytorch.pte import read_delegate_calls
from tir_passes.cascader.objective import Objective
from tvm_npu.simulator import estimate_performance
from tvm_npu.verification import verify

ACCELERATOR = "ethos-u55-128"
NETWORKS = ("mobilenet_v2", "mobilenet_v3_small", "resnet18", "squeezenet1_1", "shufflenet_v2_x1_0")
INPUT_SHAPE = (1, 3, 224, 224)
COLUMNS = ("Network", "Vela's delegates", "SRAM (KiB)", "Flash (KiB)", "Cycles (thousands)", "Cycles in Vela's SRAM")
UNIT_DIVISORS = (1024, 1024, 1000, 1000)  # For each pair that `compare_network` returns.


def save_network(name: str, path: Path) -> None:
    torch.manual_seed(0)
    network = torchvision.models.get_model(name)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():  # Without batch statistics, the activations of random weights decay to zero.
        network.train()(torch.randn(2, *INPUT_SHAPE[1:]))
    torch.export.save(quantize_module(network, (torch.randn(INPUT_SHAPE),)), path)


def lower_with_vela(path: Path) -> bytes:
    partitioner = EthosUPartitioner(EthosUCompileSpec(ACCELERATOR))
    return to_edge_transform_and_lower(torch.export.load(path), partitioner=[partitioner]).to_executorch().buffer


def compare_network(path: Path, should_verify: bool) -> tuple[int, list[tuple[int, int]]]:
    """Return the number of Vela's delegates, and a (Vela, tvm-npu) pair for each other column."""
    networks = [network for network, _ in read_delegate_calls(path.with_suffix(".pte").read_bytes())]
    sram_bytes = max(network.sizes[1] for network in networks)
    fastest = tvm_npu.build(path, ACCELERATOR, integer_io=True, sram_budget=sram_bytes)
    if fastest.report["cpu_ops"]:
        sys.exit(f"{path.stem} has CPU operators")
    cycles = sum(estimate_performance(network.payload, fastest.program.system).cycles for network in networks)
    smallest = tvm_npu.Built(fastest.compilation.rebuild_for_objective(Objective("Size", cycle_budget=cycles)))
    if should_verify and not (result := verify(smallest, path, count=1)).is_exact:
        sys.exit(f"{path.stem}: {result}")
    return len(networks), [
        (sram_bytes, smallest.report["sram_bytes"]),
        (sum(len(network.payload) + len(network.constants) for network in networks), smallest.report["flash_bytes"]),
        (cycles, smallest.report["cycles"]),
        (cycles, fastest.report["cycles"]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--verify", action="store_true", help="run each smallest schedule on the simulator")
    arguments = parser.parse_args()
    arguments.work_directory.mkdir(parents=True, exist_ok=True)
    rows, ratios = [], []
    for name in NETWORKS:
        path = arguments.work_directory / f"{name}.pt2"
        if not path.exists():
            save_network(name, path)
        if not path.with_suffix(".pte").exists():
            path.with_suffix(".pte").write_bytes(lower_with_vela(path))
        delegate_count, pairs = compare_network(path, arguments.verify)
        cells = (
            f"{vela / divisor:,.1f} / {actual / divisor:,.1f}"
            for (vela, actual), divisor in zip(pairs, UNIT_DIVISORS, strict=True)
        )
        rows.append([name, delegate_count, *cells])
        ratios.append([vela / actual for vela, actual in pairs])
        print(*rows[-1], file=sys.stderr)
    means = (f"**{statistics.geometric_mean(column):.2f}x**" for column in zip(*ratios, strict=True))
    print(tabulate([*rows, ["**Vela / tvm-npu, geomean**", "", *means]], COLUMNS, "pipe"))


if __name__ == "__main__":
    main()
