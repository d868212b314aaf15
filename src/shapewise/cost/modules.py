"""Which module of the source model a node came from."""

from __future__ import annotations

import ast
from contextlib import suppress

from shapewise.graph.records import Node

SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def module_of(node: Node) -> str:
    """A dotted path such as `encoder.layer.0.attention`, or "" where the file does not say."""
    for entry in node.proto.metadata_props:
        if entry.key == SCOPES_KEY:
            with suppress(ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
                # The last scope is the node's own name, and the one before it is a full path.
                return str(ast.literal_eval(entry.value)[-2])
    path: list[str] = []
    for part in filter(None, node.own_name.partition(";")[0].split("/")[:-1]):
        # TorchScript's exporter repeats a container's name in its children's: /layer1/layer1.0/conv1.
        if path and part.startswith(f"{path[-1]}."):
            path.pop()
        path.append(part)
    return ".".join(path)
