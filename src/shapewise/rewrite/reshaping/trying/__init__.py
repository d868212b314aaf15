"""Finding out whether pinned symbols can be freed, for lint and repair."""
