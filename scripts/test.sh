#!/usr/bin/env bash
# Runs the tests on all cores. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh" test

OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 exec python -m pytest --quiet --numprocesses auto --dist worksteal "$@"
