"""A light read-only graph, and model files read and written without loading their weights."""
