"""The operators of exported torch programs."""
