"""The private parts of torch that the reader of live programs needs."""

from __future__ import annotations

import json
from typing import Any


def as_json(serde: Any, record: object) -> Any:
    """A record of torch's export schema, as a .pt2 file would hold it."""
    return json.loads(serde._to_json_bytes(record))


def storage_identity(tensor: Any) -> int:
    """It tells tied weights on the meta device too, where every address is 0."""
    return int(tensor.untyped_storage()._cdata)
