"""Random networks in the .tflite output format, with random operators left to the CPU."""

import random
from dataclasses import replace

import pytest

from tests.deploy.firmware import assert_runs_match, generate_reference_runs
from tests.deploy.interpreter import Interpreter
from tests.fuzz.cases import generate_case, generate_model
from tir_passes.cascader.objective import Objective
from tir_passes.hardware.system import load_system
from tvm_npu.backend.options import CompileOptions
from tvm_npu.deploy.tflite import encode_model
from tvm_npu.deploy.tflite_build import compile_tflite
from tvm_npu.frontends.tflite import file


@pytest.mark.parametrize("seed", range(12))
def test_random_network_is_exact_with_ignored_operators(seed):
    case, rng = generate_case(seed), random.Random(seed)
    model = file.parse_model(source := generate_model(case))
    codes = sorted({file.get_operator_code(model, operator) for operator in model.subgraphs[0].operators})
    accelerator, *names = case.system
    system = replace(load_system(accelerator, None, *names), tensor_alignment=rng.choice([16, 16, 128]))
    options, ignored_codes = CompileOptions(system, Objective(case.optimise)), [x for x in codes if rng.random() < 0.3]
    interpreter = Interpreter(encode_model(compile_tflite(source, options, ignored_codes)))
    assert_runs_match(interpreter, generate_reference_runs(source, 2))
    main = interpreter.main
    cpu_operators = (
        op for op, code in zip(main.operators, interpreter.operator_codes, strict=True) if code in ignored_codes
    )
    indices = {*main.inputs, *main.outputs, *(index for op in cpu_operators for index in op.inputs + op.outputs)}
    assert not any(interpreter.offsets.get(index, 0) % system.tensor_alignment for index in indices)
