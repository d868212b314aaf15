"""The walk over a graph: facts, requirements, subgraphs and functions."""
