"""Quantize small modules as users do."""

import torch
from executorch.backends.arm import quantizer as arm
from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


class Network(torch.nn.Module):
    """A module whose `forward` is `function(self, *inputs)`. Tensors in `members` become buffers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            (self.register_buffer if isinstance(member, torch.Tensor) else self.add_module)(name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def create_quantizer(kind):
    if kind == "xnnpack":
        return xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(is_per_channel=True))
    config = arm.get_symmetric_quantization_config if kind == "int8" else arm.get_symmetric_a16w8_quantization_config
    return arm.EthosUQuantizer(EthosUCompileSpec("ethos-u55-128")).set_global(config())


def quantize_module(module, inputs, kind="int8"):
    """Return the quantized `ExportedProgram`, calibrated on `inputs`. `kind` is int8, int16 or xnnpack."""
    prepared = prepare_pt2e(
        torch.export.export(module.eval(), inputs).module(check_guards=False), create_quantizer(kind)
    )
    prepared(*inputs)
    return torch.export.export(convert_pt2e(prepared), inputs)


def run_module(module, inputs):
    return [x.numpy(force=True) for x in torch.utils._pytree.tree_leaves(module(*inputs))]
