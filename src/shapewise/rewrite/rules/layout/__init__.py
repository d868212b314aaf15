"""Rules for nodes that move elements or change a shape, and compute nothing."""
