"""Small torch modules, exported at fixed sizes."""

import io
import warnings

import torch


class Module(torch.nn.Module):
    """A function of the module and its input, with the layers that it needs."""

    def __init__(self, function, parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def traced(module, shape):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.randn(shape),), file := io.BytesIO(), input_names=["x"], dynamo=False)
    return file.getvalue()


def captured(module, shape):
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(module, (torch.randn(shape),), input_names=["x"], dynamo=True, verbose=False)
    return program.model_proto.SerializeToString()
