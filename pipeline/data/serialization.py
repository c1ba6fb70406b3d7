"""Arrays and JSON values in one `.npz` blob, which loads without pickle."""

import io
import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from capsnet.serving.images import Preprocessing


def serialize_fields(fields: Mapping[str, Any]) -> bytes:
    """Serialize arrays, JSON values, and a `Preprocessing` under the key `preprocessing`."""
    arrays: dict[str, Any] = {k: v for k, v in fields.items() if isinstance(v, np.ndarray)}
    values = {key: value for key, value in fields.items() if key not in arrays}
    text = json.dumps(values, default=asdict).encode()
    buffer = io.BytesIO()
    np.savez(buffer, json=np.frombuffer(text, np.uint8), **arrays)
    return buffer.getvalue()


def deserialize_fields(content: bytes) -> dict[str, Any]:
    """Return the fields that `serialize_fields` wrote to `content`."""
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        fields = dict(archive)
    fields |= json.loads(fields.pop("json").tobytes())
    if settings := fields.get("preprocessing"):
        fields["preprocessing"] = Preprocessing(**settings | {"shape": tuple(settings["shape"])})
    return fields
