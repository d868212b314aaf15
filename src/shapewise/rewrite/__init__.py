"""The optimiser: an engine, patterns, passes over the whole graph, and one file for each family of rules."""

from shapewise.deferred import import_deferring

# sympy would take a third of a small model's time. onnx_ir needs it only for arithmetic on declared dimensions.
import_deferring("onnx_ir", deferred="sympy")
