"""The passes that `pipeline.py` lists, each in a file with its report."""
