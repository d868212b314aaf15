"""Making grids, anchors and position tables again at a new size."""
