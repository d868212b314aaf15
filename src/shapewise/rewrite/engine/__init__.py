"""What runs the rules: the driver, proposals, their checks, and the change to the graph."""
