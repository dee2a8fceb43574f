"""The saved runs of `gputop bench`: a file each, as --json prints it. None is ever changed, so none can be lost."""

import json
import os
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from gputop import units
from gputop.commands.bench.json_result import SCHEMA, run_from
from gputop.commands.bench.results import BenchResult
from gputop.errors import GputopError, write_error
from gputop.recording.snapshot.export import whole_or_not_at_all


class Saved(NamedTuple):
    run: BenchResult
    verdict: str
    path: Path


def runs_folder(key: str = "") -> Path:
    """By card and not by host: the machines of a cluster share their homes, and a card may move."""
    return platformdirs.user_state_path("gputop") / "bench-runs" / re.sub(r"[^\w-]", "_", key)


def load(key: str = "") -> tuple[list[Saved], list[str]]:
    """Of one card or of all, oldest first; and notes on the files that were passed over."""
    found, unread = [], {"from a newer gputop": list[Path](), "damaged or unreadable": list[Path]()}
    for path in sorted(runs_folder(key).glob("*.json" if key else "*/*.json")):
        try:
            document = json.loads(path.read_bytes())
            if document["schema"] != SCHEMA and re.fullmatch(r"gputop\.bench/\d+", document["schema"]):
                unread["from a newer gputop"].append(path)
            else:
                found.append(Saved(run_from(document), str(document["verdict"]), path))
        except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            unread["damaged or unreadable"].append(path)
    notes = [
        f"{units.count(len(paths), 'saved run')} {why}, left in place and not used: {paths[0]}" + "…" * (len(paths) > 1)
        for why, paths in unread.items()
        if paths
    ]
    return sorted(found, key=lambda saved: saved.run.time_s), notes


def new_path(run: BenchResult) -> Path:
    return (
        runs_folder(run.key) / f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(run.time_s))}-{os.urandom(3).hex()}.json"
    )


def save(path: Path, document: dict[str, Any]) -> str | None:
    """A note, if it could not be done."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_or_not_at_all(path) as draft:
            draft.write_text(json.dumps(document, indent=2, allow_nan=False) + "\n")
    except (OSError, GputopError) as error:
        return f"{write_error(path.parent, error) if isinstance(error, OSError) else error} This run is not saved."
    return None
