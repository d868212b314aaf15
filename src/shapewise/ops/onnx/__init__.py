"""The standard operators. A rule also serves a twin in com.microsoft that means the same."""
