#!/usr/bin/env python
"""Mutates small models of every format, and reports each that is neither compiled nor refused."""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).parents[1]))  # Take precedence over the `tests` package that tosa-tools installs.

from tests.malformed.harness import SUFFIXES, CompileWorker, generate_malformed_file
from tests.malformed.seeds import collect_seed_models


def fuzz_format(format: str, numbers: range, output_directory: Path) -> int:
    """Fuzz `format` with the seeds in `numbers`, and return the number of failures."""
    models, start_time = collect_seed_models(format), time.monotonic()
    counts: Counter[str] = Counter()
    with CompileWorker() as worker:
        for number in tqdm(numbers, format, unit="file", disable=None):
            data = generate_malformed_file(format, models, number)
            outcome = worker.try_compile(format, data, number)
            counts[outcome.kind] += 1
            if outcome.is_fault:
                path = output_directory / f"{format}_{number}{SUFFIXES[format]}"
                output_directory.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
                path.with_suffix(".txt").write_text(outcome.details)
                tqdm.write(f"{path}: {outcome.kind}")
    failure_count = len(numbers) - counts["compiled"] - counts["refused"]
    print(
        f"{format}: {len(numbers):,} files from {len(models)} models in {time.monotonic() - start_time:.0f} s: "
        f"{counts['compiled']:,} compiled, {counts['refused']:,} refused, {failure_count:,} faults"
    )
    return failure_count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=SUFFIXES, default=list(SUFFIXES))
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000, help="how many files of each format")
    parser.add_argument("--output-dir", type=Path, default=Path("build/fuzz_files"), help="where to save failures")
    arguments = parser.parse_args()
    numbers = range(arguments.start, arguments.start + arguments.count)
    return 1 if sum(fuzz_format(format, numbers, arguments.output_dir) for format in arguments.formats) else 0


if __name__ == "__main__":
    sys.exit(main())
