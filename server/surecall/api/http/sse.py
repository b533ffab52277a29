"""Encodes server-sent events."""

from surecall.core.json_utils import encode_json


def encode_sse_event(name: str, **fields: object) -> bytes:
    """Writes `name` both on the `event:` line and as the `type` of the data."""
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode_json({"type": name, **fields}))
