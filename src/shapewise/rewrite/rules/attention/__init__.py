"""Attention, recognised by what it computes, and the rotary embedding before it."""
