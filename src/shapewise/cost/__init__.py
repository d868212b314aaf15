"""Arithmetic, traffic and weights, worked out from a trace."""
