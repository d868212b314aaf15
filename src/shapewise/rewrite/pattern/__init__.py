"""Patterns as data, and matching them."""
