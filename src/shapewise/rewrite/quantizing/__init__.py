"""Storing weights in 8 or 4 bits: which ones, in which form, and the nodes that read them."""
