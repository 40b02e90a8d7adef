#!/usr/bin/env bash
# Compiles the bundled model, checks it against the reference kernels, and classifies new pictures on the simulator.
set -euo pipefail
source "$(dirname "$0")/environment.sh" ""

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

model=examples/shapes/shapes.tflite
show tvm-npu compile $model --accelerator-config ethos-u55-128 --output-dir output/demo
show tvm-npu verify $model --accelerator-config ethos-u55-128 --sram-budget min
show python -m examples.shapes.classify
