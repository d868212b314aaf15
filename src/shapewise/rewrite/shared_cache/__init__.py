"""Letting each past of a KV cache and its present be one buffer, which is longer than the tokens in it."""
