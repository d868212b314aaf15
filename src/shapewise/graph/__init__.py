"""The read-only graph that the analysis walks."""
