"""PyTorch: exports that keep broadcasting, and the reader of exported programs. torch is imported only when used."""

from shapewise.torch.patches import torch_export_patches

__all__ = ["torch_export_patches"]
