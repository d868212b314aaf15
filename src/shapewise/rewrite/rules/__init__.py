"""The built-in rules, one file a family. `rewrite/order.py` says when each is tried."""
