"""Places buffers with known lifetimes in one arena. Knows nothing of ONNX."""

from shapewise.memory.packing.packer import pack
from shapewise.memory.packing.spans import Span, lower_bound

__all__ = ["Span", "lower_bound", "pack"]
