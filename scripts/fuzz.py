#!/usr/bin/env python
"""Compiles random networks for random targets and budgets, and compares each with the reference."""

import argparse
import sys
import traceback
from collections import Counter
from pathlib import Path

from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.fuzz.cases import FuzzCase, generate_case, generate_model, shrink_case
from tests.fuzz.oracle import check_case


def get_failure_signature(error: Exception) -> str:
    """Return the type and source location of `error`, which are stable while a case shrinks."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"


def save_shrunk_case(case: FuzzCase, error: Exception, directory: Path) -> Path:
    errors = {case: error}

    def has_same_failure(candidate: FuzzCase) -> bool:
        try:
            check_case(candidate)
        except Exception as candidate_error:
            errors[candidate] = candidate_error
            return get_failure_signature(candidate_error) == get_failure_signature(error)
        return False

    shrunk = shrink_case(case, has_same_failure)
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{case.seed}.txt"
    path.write_text(f"{shrunk}\n\n{''.join(traceback.format_exception(errors[shrunk]))}")
    path.with_suffix(".tflite").write_bytes(generate_model(shrunk))
    return path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="how many networks")
    parser.add_argument("--accelerator", default="", help="only NPUs whose names start with this, such as ethos-u85")
    parser.add_argument("--shrink", type=int, default=3, help="how many failures of each kind to shrink and save")
    parser.add_argument("--output-dir", type=Path, default=Path("build/fuzz"), help="where to save them")
    arguments = parser.parse_args()
    coverage: Counter[str] = Counter()
    failures: Counter[str] = Counter()
    for seed in tqdm(range(arguments.start, arguments.start + arguments.count), unit="network", disable=None):
        case = generate_case(seed, arguments.accelerator)
        try:
            coverage.update(check_case(case))
        except Exception as error:
            failures[get_failure_signature(error)] += 1
            summary = " ".join(str(error).split())[:200]
            tqdm.write(f"Seed {seed}: {get_failure_signature(error)}: {summary}")
            if failures[get_failure_signature(error)] <= arguments.shrink:
                tqdm.write(f"Saved {save_shrunk_case(case, error, arguments.output_dir)}")
    for name, count in coverage.most_common():
        print(f"{count:8,} {name}")
    print(f"{failures.total():,} of {arguments.count:,} networks failed.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
