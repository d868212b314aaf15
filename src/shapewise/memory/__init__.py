"""Lifetimes, reuse, the peak and the arena, worked out from a trace."""
