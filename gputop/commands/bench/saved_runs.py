"""The saved runs of `gputop bench`: a file each, as --json prints it. None is ever changed, so none can be lost."""

import json
import os
import re
import time
from pathlib import Path

import platformdirs

from gputop import units
from gputop.commands.bench.json_result import SCHEMA, BenchReport, bench_json, result_from_json
from gputop.commands.bench.results import BenchResult, SavedRun
from gputop.errors import GputopError, write_error
from gputop.recording.snapshot.export import atomic_write


def runs_folder(device_id: str = "") -> Path:
    """Return the folder of one device's runs, or without an id the folder that holds all of those.

    Runs are filed by card and not by host, since the machines of a cluster share their homes and a card may move.
    """
    return platformdirs.user_state_path("gputop") / "bench-runs" / re.sub(r"[^\w-]", "_", device_id)


def load(device_id: str = "") -> tuple[list[SavedRun], list[str]]:
    """Return the saved runs of one device or of all, oldest first, and notes on the files that could not be used."""
    runs, too_new, damaged = [], [], []
    for path in sorted(runs_folder(device_id).glob("*.json" if device_id else "*/*.json")):
        try:
            document = json.loads(path.read_bytes())
            if document["schema"] != SCHEMA and re.fullmatch(r"gputop\.bench/\d+", document["schema"]):
                too_new.append(path)
            else:
                runs.append(SavedRun(result_from_json(document), str(document["verdict"]), path))
        except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            damaged.append(path)
    unused = [(too_new, "from a newer gputop"), (damaged, "damaged or unreadable")]
    notes = [_note_on_unused(paths, reason) for paths, reason in unused if paths]
    return sorted(runs, key=lambda saved: saved.run.time_s), notes


def _note_on_unused(paths: list[Path], reason: str) -> str:
    """Return a note that counts the files that were passed over for this reason, and names the first."""
    more = "…" if len(paths) > 1 else ""
    return f"{units.count(len(paths), 'saved run')} {reason}, left in place and not used: {paths[0]}{more}"


def _new_path(run: BenchResult) -> Path:
    """Return a path for a run. Its random part keeps apart runs that start in the same second."""
    utc_time = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(run.time_s))
    return runs_folder(run.device_id) / f"{utc_time}-{os.urandom(3).hex()}.json"


def save(report: BenchReport) -> BenchReport:
    """Save a report, and return it with its `saved_to` path, or with a note if it could not be saved."""
    path = _new_path(report.run)
    saved = report._replace(saved_to=path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as draft:
            draft.write_text(json.dumps(bench_json(saved), indent=2, allow_nan=False) + "\n")
    except (OSError, GputopError) as error:
        cause = write_error(path.parent, error) if isinstance(error, OSError) else error
        return report._replace(notes=[*report.notes, f"{cause} This run is not saved."])
    return saved
