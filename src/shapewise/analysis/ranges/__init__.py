"""A model over ranges of sizes: whether it runs at all of them, and the worst case of each figure."""
