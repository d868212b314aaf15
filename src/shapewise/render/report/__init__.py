"""The interactive report: one page that holds the formulas and evaluates them as the reader moves the sizes."""
