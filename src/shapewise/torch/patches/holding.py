"""How long a module's Python code keeps each tensor, as seen while torch.export traces it.

torch's tracer refers to the tensors of a run weakly, so one leaves its table when the last variable lets go of it. Each
node is stamped with its number, and with the number of the last node during which one of its results was still there.
The stamp is in the node's `custom` metadata, which torch carries through its passes and its serialiser.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

STAMP = "shapewise.held"


@contextmanager
def stamping_lifetimes() -> Iterator[None]:
    """Outside an export it does nothing."""
    mode = import_module("torch.fx.experimental.proxy_tensor").get_proxy_mode()
    if mode is None:
        yield
        return
    tracer, create_node = mode.tracer, mode.tracer.create_node
    numbers: dict[Any, int] = {}
    last_seen: dict[Any, int] = {}

    def create_and_look(*arguments: Any, **named: Any) -> Any:
        node = create_node(*arguments, **named)
        numbers[node] = last_seen[node] = now = len(numbers)
        for tracked in tracer.tensor_tracker.values():
            last_seen[tracked.proxy.node] = now
        return node

    with patch.object(tracer, "create_node", create_and_look):
        yield
    for node in reversed(numbers):
        if node.target is operator.getitem:  # it picks one of several results, and is not serialised
            last_seen[node.args[0]] = max(last_seen.get(node.args[0], 0), last_seen[node])
        node.meta["custom"] = {**node.meta.get("custom", {}), STAMP: [numbers[node], last_seen[node]]}
