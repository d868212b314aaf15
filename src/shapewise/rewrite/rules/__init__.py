"""The built-in rules."""

# The modules of this package that hold rules. Within a stage, rules are tried in this order.
FAMILIES = (
    *("cleanup", "convolution", "folding", "fusion.activations", "fusion.norms", "input_forms", "shape_arithmetic"),
    *("layout.views", "layout.broadcast", "layout.inverses", "layout.pieces", "layout.transposes", "layout.pointwise"),
    *("layout.slices", "layout.sequences", "matmul", "no_ops", "scalars", "weights"),
)
