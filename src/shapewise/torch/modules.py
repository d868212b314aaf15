"""An nn.Module as a Source, from nothing but its inputs' shapes."""

from __future__ import annotations

import torch

from shapewise.io.source import Source
from shapewise.torch.arguments import arguments_of
from shapewise.torch.exporting import Calling
from shapewise.torch.tracer import ModuleTracer


def read_module(module: torch.nn.Module, given: object) -> Source:
    """`given` holds the arguments of its `forward`."""
    arguments = arguments_of(module, given)
    device = next((each.device for each in (*module.parameters(), *module.buffers())), torch.device("cpu"))
    source = ModuleTracer(Calling(module, arguments), arguments.inputs, device).first()
    source.proto.graph.name = type(module).__name__
    return source
