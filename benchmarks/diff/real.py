"""`gputop diff` on real logs: the known pairs, and the halves of each steady log against each other."""

import csv
from collections.abc import Iterator
from pathlib import Path

from benchmarks.diff.score import MAIN, called_changed, diff
from gputop.collectors.files import open_recording
from gputop.errors import GputopError
from gputop.recording.recording import LogHints
from gputop.recording.snapshot.export import Export
from gputop.samples import Origin


def _index(folder: Path) -> list[dict[str, str]]:
    with (folder / "index.csv").open() as file:
        return list(csv.DictReader(file))


def known_pairs(folder: Path) -> Iterator[str]:
    yield "| First log | Second log | Verdict | Grounds |\n|---|---|---|---|"
    rows = {row["file"]: row for row in _index(folder)}
    names = list(rows)
    for a in (row for row in rows.values() if row["pair"] and names.index(row["pair"]) > names.index(row["file"])):
        b = rows[a["pair"]]
        flags = [f"--columns-{side}={row['columns']}" for side, row in zip("ab", (a, b)) if row["columns"]]
        result = diff(folder / a["file"], folder / b["file"], *flags)
        yield f"| {Path(a['file']).stem} | {Path(b['file']).stem} | {result['verdict']} | {result['grounds']} |"


def halves(folder: Path, scratch: Path) -> Iterator[str]:
    yield "| Log | Verdict | Utilization | Power | Called changed |\n|---|---|---|---|---|"
    for row in (row for row in _index(folder) if row["behaviour"] in ("steady", "periodic", "starved")):
        try:
            samples = list(open_recording(folder / row["file"], LogHints()).samples())
        except GputopError:  # it needs --columns
            continue
        samples = [each for each in samples if each.time_s - samples[0].time_s >= float(row["steady_from_s"] or 0)]
        paths = [scratch / "first.jsonl.gz", scratch / "second.jsonl.gz"]
        for path, half in zip(paths, (samples[: len(samples) // 2], samples[len(samples) // 2 :])):
            export = Export(path, Origin(), overwrite=True)
            for sample in half:
                export.add(sample)
            export.close()
        result = diff(*paths)
        moves = [result["metrics"].get(name, {}).get("change_pct") for name in MAIN]
        cells = [f"{move['value']:+.1f}%" if move else "–" for move in moves]
        changed = [name for name, figure in result["metrics"].items() if figure["call"] == "changed"]
        said = (", ".join(changed) or "the verdict") * called_changed(result)
        yield f"| {row['file']} | {result['verdict']} ({result['basis']}) | {' | '.join(cells)} | {said} |"
