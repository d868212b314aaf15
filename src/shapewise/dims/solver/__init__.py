"""Conditions on sizes: what follows from them, which sizes meet them, and how to say them briefly."""
