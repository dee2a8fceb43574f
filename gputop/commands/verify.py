"""gputop verify: check that snapshots are complete and undamaged, and say where they are from."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from gputop import units
from gputop.cli.context import print_json
from gputop.cli.progress import Progress
from gputop.errors import CHECK_FAILED, GputopError
from gputop.privacy.redact import printable
from gputop.recording.snapshot.verify import Verdict, verify
from gputop.render.json_report.host import provenance
from gputop.render.json_values import Json
from gputop.render.lines import Line, wrap_beside_label
from gputop.render.palette import Appearance
from gputop.render.terminal import print_lines, text_width
from gputop.when import date_and_time

SHARED_FLAGS = ()
EXAMPLES = """\
  gputop verify run.jsonl.gz         check one snapshot, and show where it is from
  gputop verify *.jsonl.gz --json    check many, for a script"""

SCHEMA = "gputop.verify/1"
MAX_COMMITS_SHOWN = 5
_SYMBOLS = {"ok": ("● ", "good"), "unfinished": ("▲ ", "warning"), "joined": ("▲ ", "warning")}  # with their colours
_FAILURE_SYMBOL = ("✖ ", "critical")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the FILE operands."""
    parser.add_argument("files", metavar="FILE", type=Path, nargs="+", help="a snapshot; - is standard input")
    parser.set_defaults(files=None)  # argparse warns of an operand whose default is an empty list
    parser.epilog = "Exits with 0 if all are intact, 1 if one is not, and 2 if one is unreadable."


def run(args: argparse.Namespace) -> int:
    """Check and print each file, and return the worst exit status. One unreadable file does not stop the others."""
    results: list[Verdict | GputopError] = []
    appearance = Appearance.of_terminal(args.ascii, args.light)
    for path in args.files:
        try:
            results.append(_verify_with_progress(path, appearance))
        except GputopError as error:
            if len(args.files) == 1:
                raise
            results.append(error)
        if not args.json:
            print_lines(_result_lines(path, results[-1]), appearance)
    status = max(map(_exit_status, results))
    if args.json:
        print_json({"schema": SCHEMA, "ok": status == 0, "files": list(map(_result_json, args.files, results))})
    return status


def _exit_status(result: Verdict | GputopError) -> int:
    """Return the exit status for one file."""
    if isinstance(result, GputopError):
        return result.exit_status
    return CHECK_FAILED if result.flaws else 0


def _verify_with_progress(path: Path, appearance: Appearance) -> Verdict:
    """Check one file, with a progress line if that takes more than a second."""
    with Progress(appearance, after_s=1) as progress:
        label = f"Checking {printable(path.name)}"
        return verify(path, lambda share: progress.show(share, label))


def _result_json(path: Path, result: Verdict | GputopError) -> Json:
    """Return the JSON object for one file."""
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


def _result_lines(path: Path, result: Verdict | GputopError) -> Iterator[Line]:
    """Yield the text for one file: a heading with its status, and then a row for each fact."""
    if isinstance(result, GputopError):
        status, rows = "unreadable", [("Problem", str(result))]
    else:
        status, rows = result.status, list(_fact_rows(result))
    symbol, colour = _SYMBOLS.get(status, _FAILURE_SYMBOL)
    yield [(symbol, colour), (f"{printable(str(path))}: ", ""), (status, colour)]
    for label, text in rows:
        yield from wrap_beside_label([(f"  {label:<9}", "dim")], printable(text), text_width())


def _fact_rows(verdict: Verdict) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each row about a snapshot file that could be read, intact or not."""
    for flaw in verdict.flaws:
        yield "Problem", flaw.note
    if not verdict.flaws:
        checked = "size, sample count and checksum"
        yield "Checked", f"{checked}, and manifest.json" if verdict.matches_manifest else checked
    yield "Holds", _describe_samples(verdict)
    yield "Size", units.count(verdict.size_bytes, "byte")
    yield "From", _describe_source(verdict)
    commits = list(dict.fromkeys(verdict.commits.values()))
    for commit in commits[:MAX_COMMITS_SHOWN]:
        yield "Commit", commit
    if len(commits) > MAX_COMMITS_SHOWN:
        yield "", f"and {len(commits) - MAX_COMMITS_SHOWN:,} more, which --json lists"


def _describe_samples(verdict: Verdict) -> str:
    """Return how many samples the snapshot holds, and the period that they cover. "~" marks an assumed clock."""
    samples = units.count(verdict.samples, "simulated sample" if verdict.origin.simulated else "sample")
    if verdict.began_s is None or verdict.ended_s is None:
        return samples
    length = units.duration(verdict.ended_s - verdict.began_s)
    if verdict.origin.clock_assumed:
        return f"{samples} over ~{length}"
    return f"{samples} over {length} from {date_and_time(verdict.began_s, verdict.host.utc_offset_s)}"


def _describe_source(verdict: Verdict) -> str:
    """Return the host and the versions that the snapshot was recorded with. For a fleet, the hosts are counted."""
    origin = verdict.origin
    source = provenance(origin, verdict.host, verdict.commits)

    def fact(label: str, key: str) -> str:
        return f"{label} {source[key] or units.UNKNOWN}"

    if origin.fleet and len(verdict.hosts) > 1:
        facts = [units.count(len(verdict.hosts), "host")]
    else:
        facts = [fact("host", "host"), fact("driver", "driver"), fact("CUDA", "cuda")]
    facts.append(fact("gputop", "gputop"))
    if origin.log_format:
        facts.append(f"log format {origin.log_format}")
    return ", ".join(facts)
