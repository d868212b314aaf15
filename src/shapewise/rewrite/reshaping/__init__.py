"""Giving a model other input sizes, by rewriting the constants that stood for the old ones."""
