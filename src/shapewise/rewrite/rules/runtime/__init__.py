"""Fusions into onnxruntime's own operators, for those that its CPU provider runs."""
