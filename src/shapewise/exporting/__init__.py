"""From a torch module or a checkpoint to an ONNX model that agrees with it."""
