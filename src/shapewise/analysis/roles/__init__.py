"""What each symbol, input and output is for. `inference` puts together what the other modules find in the graph."""
