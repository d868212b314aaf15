"""Sizing a language model as a serving engine runs it."""
