"""Rewrites that lower the peak. They work on the finished model, after the rules."""
