"""Read the small JSON files that describe a model."""

import json
from pathlib import Path
from typing import Any

from gputop.errors import GputopError

MAX_JSON_BYTES = 100_000_000  # the safetensors format's own limit for a header; an index of 1T parameters takes 13 MB


def unreadable_error(path: Path, error: OSError) -> GputopError:
    return GputopError("bad-model", f"{path} cannot be read: {error.strerror}.")


def too_large_error(source: str) -> GputopError:
    """Return the error for a file or header over MAX_JSON_BYTES. `source` names it."""
    return GputopError("bad-model", f"{source} is over the limit of {MAX_JSON_BYTES // 10**6} MB.")


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file. Raise GputopError if it is unreadable, too large or no object."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_JSON_BYTES + 1)
    except OSError as error:
        raise unreadable_error(path, error) from None
    if len(data) > MAX_JSON_BYTES:
        raise too_large_error(str(path))
    return parse_json_object(data, str(path))


def parse_json_object(data: bytes, source: str) -> dict[str, Any]:
    """Return the JSON object in `data`, or raise GputopError. `source` names the data in the message."""
    try:
        value = json.loads(data)
    except json.JSONDecodeError as error:
        raise GputopError("bad-model", f"{source} is not valid JSON: line {error.lineno}: {error.msg}.") from None
    except (ValueError, RecursionError):
        raise GputopError("bad-model", f"{source} is not JSON.") from None
    if not isinstance(value, dict):
        raise GputopError("bad-model", f"{source} must hold a JSON object, not {value!r:.40}.")
    return value
