"""Read the names and sizes of the tensors in safetensors files. Only the headers are read."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from gputop import units
from gputop.errors import GputopError
from gputop.estimate.models.files import MAX_JSON_BYTES, parse_json_object, too_large_error, unreadable_error

LENGTH_BYTES = 8  # a file begins with the length of its header
MAX_SHARDS = 10_000
MAX_DIMENSIONS, MAX_SIZE = 8, 2**40  # of a tensor: beyond any model, and still safe to multiply
_SHARD = re.compile(r"(?P<prefix>.*-)(?P<number>\d+)(?P<suffix>-of-(?P<count>\d{1,6})\.safetensors)")


class Tensor(NamedTuple):
    """One tensor of a checkpoint, as its header describes it."""

    dtype: str
    sizes: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)


def shards_in(index: dict[str, Any], path: Path) -> list[Path]:
    """Return the files that a safetensors index lists. `path` is where the index was read from."""
    names = index.get("weight_map")
    if not isinstance(names, dict) or not names or not all(type(name) is str for name in names.values()):
        raise GputopError("bad-model", f"{path}: weight_map must name a file for each tensor.")
    return [path.parent / name for name in sorted(set(names.values()))]


def shards_beside(path: Path) -> list[Path]:
    """Return all the shards of a checkpoint, given any one of them, such as model-00002-of-00004.safetensors."""
    if not (match := _SHARD.fullmatch(path.name)):
        return [path]

    def shard(number: int) -> Path:
        return path.with_name(match["prefix"] + str(number).zfill(len(match["number"])) + match["suffix"])

    first = 0 if shard(0).exists() else 1  # some checkpoints number their shards from 0
    return [shard(number) for number in range(first, int(match["count"]) + 1)]


def read_tensors(shards: list[Path]) -> dict[str, Tensor]:
    """Return the tensors of all the shards, by name. Raise GputopError if a shard is missing or damaged."""
    if len(shards) > MAX_SHARDS:
        raise GputopError("bad-model", f"{len(shards):,} shards are over the limit of {MAX_SHARDS:,}.")
    if missing := [shard for shard in shards if not shard.is_file()]:
        others = f" and {units.count(len(missing) - 1, 'other')} are" if len(missing) > 1 else " is"
        problem = f"The shard {missing[0]}{others} missing, of {len(shards)}"
        raise GputopError("missing-shard", f"{problem}. Finish the download, or give the model's config.json.")
    tensors: dict[str, Tensor] = {}
    allowed_bytes = MAX_JSON_BYTES  # the limit is for all the headers together
    for shard in shards:
        header = _read_header(shard, allowed_bytes)
        allowed_bytes -= len(header)
        entries = parse_json_object(header, f"The header of {shard}")
        tensors |= {
            name: _parse_tensor(entry, name, shard) for name, entry in entries.items() if name != "__metadata__"
        }
    return tensors


def _read_header(path: Path, allowed_bytes: int) -> bytes:
    """Return the JSON header of a safetensors file. Raise GputopError if it is damaged or over `allowed_bytes`."""
    remedy = "Download it again, or give the model's config.json."
    try:
        with path.open("rb") as file:
            start = file.read(LENGTH_BYTES + 1)
            length = int.from_bytes(start[:LENGTH_BYTES], "little")
            if start.startswith(b"version h"):  # "version https://git-lfs.github.com/..."
                raise GputopError("bad-model", f"{path} is a Git LFS pointer. Run `git lfs pull`, or give config.json.")
            if len(start) <= LENGTH_BYTES:
                raise GputopError("bad-model", f"{path} is cut short: it ends before its header. {remedy}")
            if not start.endswith(b"{"):
                raise GputopError("bad-model", f"{path} is no safetensors file: it begins with no header. {remedy}")
            if length > allowed_bytes:
                raise too_large_error(f"The header of {path}")
            file.seek(LENGTH_BYTES)
            header = file.read(length)
    except OSError as error:
        raise unreadable_error(path, error) from None
    if len(header) < length:
        problem = f"its header has {len(header):,} of {length:,} bytes"
        raise GputopError("bad-model", f"{path} is cut short: {problem}. {remedy}")
    return header


def _parse_tensor(entry: Any, name: str, path: Path) -> Tensor:
    """Return the tensor that an entry of a header describes. Raise GputopError if its shape is not valid."""
    sizes = entry.get("shape") if isinstance(entry, dict) else None
    is_short_list = isinstance(sizes, list) and len(sizes) <= MAX_DIMENSIONS
    if sizes is None or not is_short_list or not all(type(size) is int and 0 <= size < MAX_SIZE for size in sizes):
        raise GputopError("bad-model", f"The header of {path} gives {name!r:.80} no valid shape.")
    return Tensor(str(entry.get("dtype")), tuple(sizes))
