"""What runs the rules: the driver, proposals, their checks, and the change to the graph."""

from shapewise.deferred import import_deferring

# sympy would take a third of a small model's time. onnx_ir needs it only for arithmetic on declared dimensions.
import_deferring("onnx_ir", deferred="sympy")
