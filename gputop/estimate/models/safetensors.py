"""The names and sizes of the tensors in safetensors files. Only headers are read."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from gputop import units
from gputop.errors import GputopError
from gputop.estimate.models.files import MAX_JSON_BYTES, parsed, too_large, unreadable

LENGTH_BYTES = 8  # a file begins with the length of its header
MAX_SHARDS = 10_000
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d{1,6})\.safetensors)")


class Tensor(NamedTuple):
    dtype: str
    sizes: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)


def shards_in(index: dict[str, Any], path: Path) -> list[Path]:
    names = index.get("weight_map")
    if not isinstance(names, dict) or not names or not all(type(name) is str for name in names.values()):
        raise GputopError("bad-model", f"{path}: weight_map must name a file for each tensor.")
    return [path.parent / name for name in sorted(set(names.values()))]


def shards_beside(path: Path) -> list[Path]:
    """One shard stands for them all."""
    if not (match := _SHARD.fullmatch(path.name)):
        return [path]
    first = 0 if path.with_name(f"{match[1]}{0:0{len(match[2])}}{match[3]}").exists() else 1
    return [path.with_name(f"{match[1]}{n:0{len(match[2])}}{match[3]}") for n in range(first, int(match[4]) + 1)]


def read_tensors(shards: list[Path]) -> dict[str, Tensor]:
    if len(shards) > MAX_SHARDS:
        raise GputopError("bad-model", f"{len(shards):,} shards are over the limit of {MAX_SHARDS:,}.")
    if missing := [shard for shard in shards if not shard.is_file()]:
        others = f" and {units.count(len(missing) - 1, 'other')} are" if len(missing) > 1 else " is"
        problem = f"The shard {missing[0]}{others} missing, of {len(shards)}"
        raise GputopError("missing-shard", f"{problem}. Finish the download, or give the model's config.json.")
    tensors: dict[str, Tensor] = {}
    room = MAX_JSON_BYTES  # for all of them together
    for shard in shards:
        header = _header(shard, room)
        room -= len(header)
        entries = parsed(header, f"The header of {shard}")
        tensors |= {name: _tensor(entry, name, shard) for name, entry in entries.items() if name != "__metadata__"}
    return tensors


def _header(path: Path, room: int) -> bytes:
    again = "Download it again, or give the model's config.json."
    try:
        with path.open("rb") as file:
            start = file.read(LENGTH_BYTES + 1)
            length = int.from_bytes(start[:LENGTH_BYTES], "little")
            if start.startswith(b"version h"):
                raise GputopError("bad-model", f"{path} is a Git LFS pointer. Run `git lfs pull`, or give config.json.")
            if len(start) <= LENGTH_BYTES:
                raise GputopError("bad-model", f"{path} is cut short: it ends before its header. {again}")
            if not start.endswith(b"{"):
                raise GputopError("bad-model", f"{path} is no safetensors file: it begins with no header. {again}")
            if length > room:
                raise too_large(f"The header of {path}")
            file.seek(LENGTH_BYTES)
            header = file.read(length)
    except OSError as error:
        raise unreadable(path, error) from None
    if len(header) < length:
        problem = f"its header has {len(header):,} of {length:,} bytes"
        raise GputopError("bad-model", f"{path} is cut short: {problem}. {again}")
    return header


def _tensor(entry: Any, name: str, path: Path) -> Tensor:
    sizes = entry.get("shape") if isinstance(entry, dict) else None
    if not isinstance(sizes, list) or len(sizes) > 8 or not all(type(n) is int and 0 <= n < 2**40 for n in sizes):
        raise GputopError("bad-model", f"The header of {path} gives {name!r:.80} no valid shape.")
    return Tensor(str(entry.get("dtype")), tuple(sizes))
