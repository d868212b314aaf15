"""Skipping the padding of a batch: the work that goes token by token is done on one matrix of the tokens that matter.

`grid` follows the positions through the graph, and `needs` proves where dropped ones do not matter, given some
`demands`. `kept` writes the nodes that meet those demands in each run, and `packing` and `rows` write the rest.
"""
