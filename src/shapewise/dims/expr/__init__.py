"""The algebra: interned formulas, their order, parsing and printing."""
