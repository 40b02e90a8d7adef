#!/usr/bin/env bash
# Runs the tests that need PyTorch and ExecuTorch, which take several GB to install. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh" test,executorch

OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 exec python -m pytest --quiet tests/pytorch "$@"
