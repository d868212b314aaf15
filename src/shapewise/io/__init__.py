"""Model files, read and written without loading their weights."""
