"""Read the small JSON files that describe a model."""

import json
from pathlib import Path
from typing import Any

from gputop.errors import GputopError

MAX_JSON_BYTES = 100_000_000  # the safetensors format's own limit for a header; an index of 1T parameters takes 13 MB


def unreadable(path: Path, error: OSError) -> GputopError:
    return GputopError("bad-model", f"{path} cannot be read: {error.strerror}.")


def too_large(what: str) -> GputopError:
    return GputopError("bad-model", f"{what} is over the limit of {MAX_JSON_BYTES // 10**6} MB.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_JSON_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    if len(data) > MAX_JSON_BYTES:
        raise too_large(str(path))
    return parsed(data, str(path))


def parsed(data: bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except json.JSONDecodeError as error:
        raise GputopError("bad-model", f"{what} is not valid JSON: line {error.lineno}: {error.msg}.") from None
    except (ValueError, RecursionError):
        raise GputopError("bad-model", f"{what} is not JSON.") from None
    if not isinstance(value, dict):
        raise GputopError("bad-model", f"{what} must hold a JSON object, not {value!r:.40}.")
    return value
