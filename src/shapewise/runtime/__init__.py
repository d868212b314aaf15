"""Running a model in onnxruntime, to check what we say about it, and to measure it."""
