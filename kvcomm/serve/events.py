"""Server-sent events."""

import json
from typing import Any


def event(data: dict[str, Any], named: bool = False) -> bytes:
    """One that is `named` has its type in a line of its own too."""
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {json.dumps(data, separators=(',', ':'))}\n\n".encode()
