"""Operators with bodies, and the containers that they carry."""
