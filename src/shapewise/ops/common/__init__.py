"""Helpers that rules of several families share. No operator is defined here."""
