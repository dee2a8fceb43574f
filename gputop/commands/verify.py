"""gputop verify: are these snapshots whole, and where are they from?"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from gputop import units
from gputop.cli.progress import Progress
from gputop.cli.setup import print_json
from gputop.errors import GputopError
from gputop.privacy.redact import printable
from gputop.recording.snapshot.verify import Verdict, verify
from gputop.render.json_report.host import provenance
from gputop.render.json_values import Json
from gputop.render.lines import Line, labelled
from gputop.render.palette import Appearance
from gputop.render.terminal import print_lines, text_width
from gputop.when import date_and_time

SHARED_FLAGS = ()

SCHEMA = "gputop.verify/1"
COMMITS_SHOWN = 5
_MARKS = {"ok": ("● ", "good"), "unfinished": ("▲ ", "warning"), "joined": ("▲ ", "warning")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", type=Path, nargs="+", help="a snapshot; - is standard input")
    parser.set_defaults(files=None)  # argparse warns of an operand whose default is an empty list
    parser.epilog = "Exits with 0 if all are whole, 1 if one is not, and 2 if one is unreadable."


def run(args: argparse.Namespace) -> int:
    results: list[Verdict | GputopError] = []
    look = Appearance.of_terminal(args.ascii, args.light)
    for path in args.files:
        try:
            results.append(_verified(path, look))
        except GputopError as error:
            if len(args.files) == 1:
                raise
            results.append(error)
        if not args.json:
            print_lines(_lines(path, results[-1]), look)
    is_ok = all(isinstance(result, Verdict) and not result.flaws for result in results)
    if args.json:
        print_json({"schema": SCHEMA, "ok": is_ok, "files": list(map(_entry, args.files, results))})
    return max(result.exit_status if isinstance(result, GputopError) else int(not is_ok) for result in results)


def _verified(path: Path, look: Appearance) -> Verdict:
    with Progress(look, after_s=1) as progress:
        words = f"Checking {printable(path.name)}"
        return verify(path, lambda share: progress.show(share, words))


def _entry(path: Path, result: Verdict | GputopError) -> Json:
    if isinstance(result, GputopError):
        return {"file": str(path), "status": "unreadable", "error": {"code": result.code, "message": str(result)}}
    return {
        "file": str(path),
        "status": result.status,
        "problems": [flaw.note for flaw in result.flaws],
        "bytes": result.size_bytes,
        "sha256": result.sha256,
        "matches_manifest": result.matches_manifest,
        "samples": result.samples,
        "hosts": result.hosts,
        "began_s": result.began_s,
        "ended_s": result.ended_s,
        "simulated": result.origin.simulated,
        "clock_assumed": result.origin.clock_assumed,
        "log_format": result.origin.log_format,
        "provenance": provenance(result.origin, result.host, result.commits),
    }


def _lines(path: Path, result: Verdict | GputopError) -> Iterator[Line]:
    status = result.status if isinstance(result, Verdict) else "unreadable"
    mark, role = _MARKS.get(status, ("✖ ", "critical"))
    yield [(mark, role), (f"{printable(str(path))}: ", ""), (status, role)]
    for label, text in _facts(result) if isinstance(result, Verdict) else [("Problem", str(result))]:
        yield from labelled([(f"  {label:<9}", "dim")], printable(text), text_width())


def _facts(verdict: Verdict) -> Iterator[tuple[str, str]]:
    origin, host = verdict.origin, verdict.host
    yield from (("Problem", flaw.note) for flaw in verdict.flaws)
    if not verdict.flaws:
        yield "Checked", "size, sample count and checksum" + ", and manifest.json" * bool(verdict.matches_manifest)
    holds = units.count(verdict.samples, "simulated sample" if origin.simulated else "sample")
    if verdict.began_s is not None and verdict.ended_s is not None:
        holds += f" over {'~' * origin.clock_assumed}{units.duration(verdict.ended_s - verdict.began_s)}"
        holds += "" if origin.clock_assumed else f" from {date_and_time(verdict.began_s, host.utc_offset_s)}"
    yield "Holds", holds
    yield "Size", units.count(verdict.size_bytes, "byte")
    source = provenance(origin, host, verdict.commits)
    named = {"host": "host", "driver": "driver", "CUDA": "cuda", "gputop": "gputop"}
    facts = [f"{name} {source[key] or units.UNKNOWN}" for name, key in named.items()]
    if origin.fleet and len(verdict.hosts) > 1:
        facts[:-1] = [units.count(len(verdict.hosts), "host")]
    yield "From", ", ".join(facts + [f"log format {origin.log_format}"] * bool(origin.log_format))
    commits = list(dict.fromkeys(verdict.commits.values()))
    yield from (("Commit", commit) for commit in commits[:COMMITS_SHOWN])
    if len(commits) > COMMITS_SHOWN:
        yield "", f"and {len(commits) - COMMITS_SHOWN:,} more, which --json lists"
