"""Hashes the command streams and constants of many models, to show that a refactoring changes no output.

python scripts/stream_hashes.py MODELS_DIR... > before.txt
python scripts/stream_hashes.py MODELS_DIR... | diff before.txt -
"""

import argparse
import hashlib
import itertools
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tqdm import tqdm

import tvm_npu
from tvm_npu.frontends import IMPORTERS

# Together these cover every family, one and two cores, SHRAM with and without LUT banks, and every memory mode.
CONFIGURATIONS = (
    ("ethos-u55-128", "Shared_Sram", "Performance"),
    ("ethos-u55-128", "Shared_Sram", "Size"),
    ("ethos-u65-512", "Dedicated_Sram", "Performance"),
    ("ethos-u55-32", "Sram_Only", "Size"),
    ("ethos-u85-256", "Shared_Sram", "Performance"),
)


def hash_streams(model: Path, configuration: tuple[str, str, str]) -> str:
    accelerator, memory_mode, optimise = configuration
    try:
        program = tvm_npu.build(model, accelerator, memory_mode=memory_mode, optimise=optimise).program
    except tvm_npu.Refusal:
        return "refused"
    payloads = [step.payload for step in program.steps if hasattr(step, "payload")]
    return hashlib.sha256(b"".join([program.constants, *payloads])).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--jobs", type=int, help="worker processes (default: one for each core)")
    arguments = parser.parse_args()
    suffixes = {suffix for importer in IMPORTERS for suffix in importer.suffixes}
    models = [path for root in arguments.directories for path in sorted(root.iterdir()) if path.suffix in suffixes]
    cases = list(itertools.product(models, CONFIGURATIONS))
    with ProcessPoolExecutor(arguments.jobs) as pool:
        digests = tqdm(pool.map(hash_streams, *zip(*cases, strict=True)), total=len(cases), disable=None)
        for (model, configuration), digest in zip(cases, digests, strict=True):
            print(f"{model.parent.name}/{model.name}", *configuration, digest, flush=True)


if __name__ == "__main__":
    main()
