"""A model of onnxruntime's CPU provider, which says what its process holds without running it.

The graph goes the way it goes in a session: `lowering` reads it as `kernels`; `fusions`, `quantized`, `float16` and
`blocked` rewrite it; `planner` and `workspace` list its allocations; `arena` replays them; `weights` counts what
loading leaves; and `process` puts these together.
"""
