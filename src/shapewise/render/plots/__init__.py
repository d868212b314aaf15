"""Charts, as matplotlib figures. Nothing here uses pyplot or changes matplotlib's settings."""
