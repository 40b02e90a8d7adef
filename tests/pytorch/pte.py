"""Run a `.pte` file: its delegates on the simulator, read as ExecuTorch's Ethos-U runtime reads them."""

import copy
import math
import struct

import numpy as np
import torch
from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.delegate import executorch_call_delegate

from tvm_npu.simulator import RawNetwork, Span
from tvm_npu.simulator.raw import RawTensor

FAST_SCRATCH_BYTES = 384 << 10  # The firmware provides region 2. This is its size in Arm's example.
_DTYPES = {schema.ScalarType.CHAR: np.int8, schema.ScalarType.SHORT: np.int16, schema.ScalarType.INT: np.int32}
_BLOCK_NAMES = ["vela_bin_stream", "cmd_data", "weight_data", "scratch_size", "inputs", "outputs", "vela_end_stream"]


def read_payload(payload, named_data=None):
    blocks, position = {}, 0
    while position < len(payload):
        name, size, is_external = struct.unpack_from("<16sIB", payload, position)
        data = payload[position + 32 : position + 32 + size]
        blocks[name.rstrip(b"\0").decode()] = named_data[data.decode()] if is_external else data
        position += 32 + 16 * math.ceil(size / 16)
    assert (list(blocks), position, blocks["cmd_data"][:4]) == (_BLOCK_NAMES, len(payload), b"COP1")

    def read_tensors(block):
        count, *fields = np.frombuffer(block, "<i4").tolist()
        rows = np.reshape(fields, (count, 9)).tolist()  # The runtime ignores each tensor's region, and uses 1.
        return tuple(
            RawTensor(tuple(shape), size, Span(1, offset, offset + math.prod(shape) * size))
            for *shape, size, offset, _ in rows
        )

    sizes = {1: int.from_bytes(blocks["scratch_size"], "little"), 2: FAST_SCRATCH_BYTES}
    inputs, outputs = read_tensors(blocks["inputs"]), read_tensors(blocks["outputs"])
    return RawNetwork(blocks["cmd_data"], blocks["weight_data"], sizes, inputs, outputs, (), ())


def read_delegate_calls(pte, named_data=None):
    """Return the network and the tensor arguments of each delegate call in the file's first method."""
    program = deserialize_pte_binary(pte).program
    plan, calls = program.execution_plan[0], []
    for call in (x.instr_args for x in plan.chains[0].instructions if isinstance(x.instr_args, schema.DelegateCall)):
        delegate = plan.delegates[call.delegate_index]
        assert delegate.id == "EthosUBackend"
        payload = program.backend_delegate_data[delegate.processed.index].data
        calls.append((read_payload(payload, named_data), [plan.values[index].val for index in call.args]))
    return calls


def run_pte(edge, inputs, named_data=None):
    """Serialize `edge`, and run its delegates from the file's bytes. PyTorch runs the operators between them."""
    module = edge.exported_program().module(check_guards=False)
    calls = iter(read_delegate_calls(copy.deepcopy(edge).to_executorch().buffer, named_data))

    class Interpreter(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if target is not executorch_call_delegate:
                return super().call_function(target, args, kwargs)
            network, tensors = next(calls)
            results = tensors[len(network.inputs) :][: len(network.outputs)]
            assert [x.numpy().dtype for x in args[1:]] == [_DTYPES[x.scalar_type] for x in tensors[: len(args) - 1]]
            # The runtime copies bytes, which are in the order of each tensor's `dim_order`.
            arrays = [x.numpy().transpose(spec.dim_order) for x, spec in zip(args[1:], tensors, strict=False)]
            outputs = network.run(arrays, [_DTYPES[x.scalar_type] for x in results])
            return [
                torch.from_numpy(x.reshape(np.take(spec.sizes, spec.dim_order)).transpose(np.argsort(spec.dim_order)))
                for x, spec in zip(outputs, results, strict=True)
            ]

    return [x.numpy(force=True) for x in torch.utils._pytree.tree_leaves(Interpreter(module).run(*inputs))]
