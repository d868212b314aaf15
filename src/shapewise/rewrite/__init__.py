"""The optimiser: an engine, patterns, passes over the whole graph, and one file for each family of rules."""
