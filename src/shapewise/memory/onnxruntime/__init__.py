"""A model of onnxruntime's CPU provider, which says what its process holds without running it.

The graph goes the way it goes in a session: `lowering` reads it as `kernels`; `fusions`, `quantized`, `float16` and
`blocked` rewrite it; `planner`, `workspace`, `attention` and `einsum` list its allocations; `runs` repeats them;
`arena` replays them, at each `rounding`; `tables`, `parsing` and `weights` count what lies outside the arena; and
`process` puts these together.
"""
