"""Emulates TFLite-Micro on a compiled .tflite: builtins use the reference kernels, streams the simulator."""

import copy

import numpy as np
from flatbuffers import flexbuffers

from tvm_npu.frontends.tflite import file
from tvm_npu.frontends.tflite.custom_operators import is_stateful
from tvm_npu.reference import isolate_operator, run_reference
from tvm_npu.simulator import Stream


class Interpreter:
    """Poisons bytes outside live tensors before each operator, since kernel scratch buffers may use them."""

    def __init__(self, data, subgraph_index=0, caller=None, custom_kernels=None):
        """`caller` shares its arena and resources. `custom_kernels` maps a code to a function from arrays to a list."""
        self.data, self.model = data, caller.model if caller else file.parse_model(data)
        self.main = main = self.model.subgraphs[subgraph_index]
        self.custom_kernels = caller.custom_kernels if caller else custom_kernels or {}
        [entry] = (entry for entry in self.model.metadata if entry.name == b"OfflineMemoryAllocation")
        plan = self.model.buffers[entry.buffer].data.view("<i4")
        assert plan[2] == len(plan) - 3
        all_tensors = [tensor for subgraph in self.model.subgraphs for tensor in subgraph.tensors]
        planned = {x: offset for x, offset in zip(all_tensors, plan[3:].tolist(), strict=True) if offset >= 0}
        self.offsets = {index: planned[x] for index, x in enumerate(main.tensors) if x in planned}
        self.tensors = {index: file.decode_tensor(self.model, main.tensors[index]) for index in self.offsets}
        size = max(offset + file.decode_tensor(self.model, x).nbytes for x, offset in planned.items())
        self.arena = caller.arena if caller else np.full(size, 0xA5, np.uint8)
        self.resources, self.initialized = (caller.resources, caller.initialized) if caller else ({}, set())
        self.handles, self.unplanned, self.histories = {}, {}, {}
        for index, tensor in self.tensors.items():
            if main.tensors[index].isVariable:
                self.get_array(index)[...] = tensor.quantization.zero_point if tensor.dtype == "int8" else 0

    @property
    def operator_codes(self):
        return [file.get_operator_code(self.model, operator) for operator in self.main.operators]

    def get_array(self, index):
        if index not in self.offsets:
            stored = self.main.tensors[index]
            if file.get_buffer_data(self.model, stored) is not None:
                return file.decode_tensor(self.model, stored).data
            return self.unplanned.setdefault(index, np.zeros(stored.shape, file.TYPES[stored.type]))
        return np.ndarray(self.tensors[index].shape, self.tensors[index].dtype, self.arena, self.offsets[index])

    def run(self, *inputs):
        for index, value in zip(self.main.inputs, inputs, strict=True):
            self.get_array(index)[...] = value
        for position, (code, operator) in enumerate(zip(self.operator_codes, self.main.operators, strict=True)):
            self._corrupt_free_bytes(position)
            if code == "ethos-u":
                self._run_npu_operator(operator)
            elif code == "CALL_ONCE":
                if (callee := operator.builtinOptions.initSubgraphIndex) not in self.initialized:
                    self.initialized.add(callee)
                    self.call_subgraph(callee)
            elif code in ("WHILE", "IF"):
                self._run_control_flow(operator)
            elif code in self.custom_kernels:
                self._set_outputs(operator, self.custom_kernels[code](*map(self.get_array, operator.inputs)))
            elif code == "VAR_HANDLE":
                self.handles[operator.outputs[0]] = operator.builtinOptions.sharedName
            elif code == "READ_VARIABLE":
                self.get_array(operator.outputs[0])[...] = self.resources[self.handles[operator.inputs[0]]]
            elif code == "ASSIGN_VARIABLE":
                self.resources[self.handles[operator.inputs[0]]] = self.get_array(operator.inputs[1]).copy()
            else:
                self._run_builtin(operator)
        return [self.get_array(index).copy() for index in self.main.outputs]

    def call_subgraph(self, index, *inputs):
        return type(self)(self.data, index, self).run(*inputs)

    def _run_control_flow(self, operator):
        options, values = operator.builtinOptions, [self.get_array(index) for index in operator.inputs]
        if hasattr(options, "thenSubgraphIndex"):
            branch = options.thenSubgraphIndex if values[0] else options.elseSubgraphIndex
            return self._set_outputs(operator, self.call_subgraph(branch, *values[1:]))
        self._set_outputs(operator, values)
        values = [self.get_array(index) for index in operator.outputs]
        while self.call_subgraph(options.condSubgraphIndex, *values)[0]:
            self._set_outputs(operator, self.call_subgraph(options.bodySubgraphIndex, *values))

    def _set_outputs(self, operator, values):
        for index, value in zip(operator.outputs, values, strict=True):
            self.get_array(index)[...] = value

    def _get_end_offset(self, index):
        return self.offsets[index] + self.tensors[index].size * np.dtype(self.tensors[index].dtype).itemsize

    def _corrupt_free_bytes(self, position):
        operators = self.main.operators
        not_yet_written = {index for operator in operators[position + 1 :] for index in operator.outputs}
        required = {index for operator in operators[position:] for index in operator.inputs + operator.outputs}
        is_free = np.zeros(len(self.arena), bool)
        for index, offset in self.offsets.items():  # The rest belongs to other subgraphs.
            is_free[offset : self._get_end_offset(index)] = True
        for index in (required | set(self.main.outputs)) - not_yet_written & set(self.offsets):
            is_free[self.offsets[index] : self._get_end_offset(index)] = False
        self.arena[is_free] = 0xA5

    def _run_npu_operator(self, operator):
        assert flexbuffers.Loads(bytes(operator.customOptions)) == 1
        payload, *regions = (self._get_tensor_bytes(index) for index in (operator.inputs + operator.outputs)[:9])
        Stream(payload.tobytes()).run(dict(enumerate(regions)))

    def _get_tensor_bytes(self, index):
        if index in self.offsets:
            assert self.offsets[index] % 16 == 0
            return self.arena[self.offsets[index] : self._get_end_offset(index)]
        stored = file.get_buffer_data(self.model, self.main.tensors[index])
        assert (stored.ctypes.data - np.frombuffer(self.data, np.uint8).ctypes.data) % 16 == 0
        return stored

    def _run_builtin(self, operator):
        computed = [index for index in operator.inputs if index in self.offsets or index in self.unplanned]
        input_values = {index: self.get_array(index).copy() for index in computed}
        for index in self.offsets.keys() & operator.outputs:
            assert all(
                self._get_end_offset(index) <= self.offsets[i] or self._get_end_offset(i) <= self.offsets[index]
                for i in self.offsets.keys() & input_values
            )
        model = copy.copy(self.model)
        model.subgraphs = [self.main]
        isolated_model, indices = isolate_operator(model, operator, input_values)
        # Each reference call starts from the initial state, so a stateful operator replays its earlier inputs.
        runs = self.histories.setdefault(operator, []) if is_stateful(model, self.main, operator) else []
        runs.append([input_values[indices[i]] for i in isolated_model.subgraphs[0].inputs])
        result = run_reference(file.serialize_model(isolated_model), runs)[-1]
        self._set_outputs(operator, result.outputs)


class DelegateInterpreter(Interpreter):
    """As under NXP's delegate: each tensor has its own memory, and only operands are copied to and from the arena."""

    def __init__(self, *args):
        self.values = {}
        super().__init__(*args)

    def get_array(self, index):
        if index not in self.offsets:
            return super().get_array(index)
        tensor = self.tensors[index]
        return self.values.setdefault(index, np.full(tensor.shape, 0x5A, tensor.dtype))

    def _corrupt_free_bytes(self, position):
        """CPU operators do not use the arena."""

    def _run_npu_operator(self, operator):
        for index in operator.inputs[4:]:
            super().get_array(index)[...] = self.get_array(index)
        super()._run_npu_operator(operator)
        for index in operator.outputs:
            self.get_array(index)[...] = super().get_array(index)
