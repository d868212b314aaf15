"""The graph as a drawing: boxes and arrows, and the languages that spell them."""
