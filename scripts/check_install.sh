#!/usr/bin/env bash
# Installs the last commit from its git URL as a wheel, without extras, and uses it far from the checkout.
set -euo pipefail
source "$(dirname "$0")/environment.sh" ""
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

python -m venv venv
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1
venv/bin/pip wheel --no-deps "git+$(venv/bin/python -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())' "$checkout")"
venv/bin/pip install ./tvm_npu-*.whl

cp "$checkout/examples/shapes/shapes.tflite" .
venv/bin/tvm-npu compile shapes.tflite
venv/bin/tvm-npu verify shapes.tflite
if command -v qemu-system-arm >/dev/null; then
    venv/bin/tvm-npu verify shapes.tflite --on qemu
fi
venv/bin/tvm-npu explain shapes.tflite --html shapes.html
venv/bin/python -c 'import tvm, tvm_npu; tvm.compile(tvm_npu.load("shapes.tflite"), "arm/ethos-u55-128")'
