"""Run the reference interpreters in a subprocess, because their kernels abort on unsupported operators."""

import importlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tir_passes.ir.views import Array
from tvm_npu.support.worker import Worker, WorkerCrashError

MICRO, LITERT = "TFLite-Micro", "LiteRT"
TensorValues = dict[int, Array]  # The key is the tensor index.
_worker = Worker()


class InterpreterError(Exception):
    """The interpreter cannot run the model."""


class InterpreterJob(NamedTuple):
    engine: str
    model: bytes
    arena_bytes: int
    inputs: list[int]
    outputs: list[int]
    intermediates: list[int]
    feeds: list[TensorValues]


def run_job(job: InterpreterJob) -> list[TensorValues]:
    try:
        response = _worker.call_function(_execute_job, job)
    except WorkerCrashError as crash:
        raise InterpreterError(f"{job.engine} aborted") from crash
    if isinstance(response, str):
        raise InterpreterError(f"{job.engine}: {response}")
    return response


def is_micro_available() -> bool:
    """TFLite-Micro has wheels only for Linux on x86-64."""
    return _worker.call_function(_can_import_micro)


def _can_import_micro() -> bool:
    try:
        importlib.import_module("tflite_micro.python.tflite_micro.runtime")
    except ImportError:
        return False
    return True


def _execute_job(job: InterpreterJob) -> list[TensorValues] | str:
    try:
        return list(_run_tflite_micro(job) if job.engine == MICRO else _run_litert(job))
    except (ImportError, MemoryError, RuntimeError, ValueError) as error:
        return str(error) or repr(error)


def _run_tflite_micro(job: InterpreterJob) -> Iterator[TensorValues]:
    from tflite_micro.python.tflite_micro.runtime import Interpreter, InterpreterConfig

    interpreter = Interpreter(job.model, [], job.arena_bytes, InterpreterConfig.kPreserveAllTensors)
    for feed in job.feeds:
        for position, index in enumerate(job.inputs):
            interpreter.set_input(feed[index], position)
        interpreter.invoke()
        intermediates = {index: np.array(interpreter.GetTensor(index, 0)["tensor_data"]) for index in job.intermediates}
        yield intermediates | {
            index: np.array(interpreter.get_output(position)) for position, index in enumerate(job.outputs)
        }


def _run_litert(job: InterpreterJob) -> Iterator[TensorValues]:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        model_content=job.model,
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    for feed in job.feeds:
        for index, value in feed.items():
            if value.size:
                interpreter.set_tensor(index, value)
        interpreter.invoke()
        # LiteRT has no buffer to return for an empty tensor.
        empty = {
            x["index"]: np.empty(x["shape"], x["dtype"]) for x in interpreter.get_tensor_details() if 0 in x["shape"]
        }
        yield {i: empty[i] if i in empty else interpreter.get_tensor(i) for i in job.outputs + job.intermediates}
