"""Tiles with halos, for convolutions and whatever else reads its neighbours.

A strip is a tile along one spatial axis. It runs the very same nodes on a window of rows, as though the input were
shorter by a multiple of every stride. Where the window ends at a true border, the nodes' own padding is right. Where
it does not, the padding spoils some rows, and those are the halo, which is cropped.

`stencils` and `frames` find how the axis runs through the graph, and `halos` how many rows are spoiled. `schedule`,
`segments` and `choice` decide what to tile. The other files write the nodes.
"""
