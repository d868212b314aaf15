"""Changes to a whole graph."""
