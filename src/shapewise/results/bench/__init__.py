"""Measured time and memory: `workload` makes the inputs, `result` measures, and `noise` judges the times."""
