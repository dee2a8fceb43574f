"""Fuzz everything that reads a file, guided by coverage: python -m benchmarks.fuzz --seconds N [--folder DIR]

Needs atheris. Each input is opened, folded into a session, and reported as JSON and as text. Anything but a
GputopError, an input that takes over 10 s, and more than 1 GB of memory end the run and keep the input in the folder.
"""

import argparse
import gzip
import json
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gputop"]):  # what parses; the rest would only slow the search down
    import gputop.collectors.logs.detect  # noqa: F401
    from gputop.collectors.files import demo_path, open_recording

from benchmarks import simulated_logs as logs
from gputop.advisor.session.session import Session
from gputop.catalog import Catalog
from gputop.config import Config
from gputop.errors import GputopError
from gputop.recording.recording import LogHints
from gputop.recording.snapshot.export import Export
from gputop.render.json_report.host import report
from gputop.render.text_report import host as host_text

HANG_S = 10
MAX_INPUT_BYTES = 16_384
# An input's first byte picks the flags, and whether the rest is gzipped first: mutants of gzip data rarely unpack.
HINTS = (
    LogHints(),
    LogHints(gpu_name="Tesla T4", interval_s=5),
    LogHints(columns=("timestamp", "utilization.gpu", "memory.used")),
    LogHints(),
)
GZIP_FLAG = 4
# What coverage cannot lead to, since regular expressions and `float` give it no sight inside.
WORDS = (
    *("N/A", "[N/A]", "[GPU is lost]", "nan", "inf", "1e308", "-1", "99999999999999999999", "0.000", "1,234", "null"),
    *("[]", "{}", "true", "01/02/26 ", "+14:00", " PM", "0001-01-01", "9999-12-31", "23:59:60", "index", "timestamp"),
    *("date", "uuid", "host", "clock_assumed", "status", "pstate", "memory.total", "power.limit", " [GiB]", "GPU-I "),
)
CSV_FORMS = (
    "sep=;\nTitle\nDate;Time;Memory Used (GiB);utilization.gpu\n" + "01.02.2026;1:00 PM;1,5;0,45\n" * 3,
    "ts,gpu,gpu_util_pct,mem_mb,power_w\n1775008423.2,0,5,1,234,70.5\n1775008424.2,1,6,1234,70.5\n",
    "".join(f"59:5{n // 2}.{n % 2},{n},{1000 * (n % 2)}\n" for n in range(12)),
    "".join(f"Sat Mar 14 10:00:0{n} UTC 2026\nutilization.gpu [%], pstate\n5 %, P0\n[N/A], P8\n" for n in range(4)),
    "timestamp,host,uuid,power.draw\n46095.5,a,GPU-1,[GPU is lost]\n46095.50001,b,GPU-2,1.234,5\n",
    'DCGM_FI_DEV_FB_USED{gpu="0",GPU_I_ID="1",GPU_I_PROFILE="1g.5gb"} 5 1775008423000\n'
    'DCGM_FI_DEV_XID_ERRORS{gpu="0"} 79\nDCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{gpu="0"} 1200\n' * 2,
)


def seeds(scratch: Path) -> Iterator[bytes]:
    sweeps = list(logs.noisy(seconds=3, gpus=2))
    texts = [logs.text_of(write(sweeps)) for write in logs.WRITERS.values()]
    texts += [logs.text_of(logs.gpustat(sweeps, indent=4)), logs.text_of(logs.query_csv(logs.noisy(90, 1))), *CSV_FORMS]
    files = [each.encode() for each in texts] + [texts[0].encode("utf-16"), gzip.compress(texts[0].encode())]
    for name in ("starved", "leak"):
        recording, path = open_recording(demo_path(name)), scratch / f"{name}.jsonl.gz"
        export = Export(path, recording.origin)
        for sample in islice(recording.samples(), 0, 80, 10):
            export.add(sample)
        export.close()
        files += [path.read_bytes(), gzip.decompress(path.read_bytes())]
    yield from (bytes([flags]) + file for file in files for flags in (0, 2, GZIP_FLAG))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--folder", type=Path, help="for the corpus, which a later run takes up, and what fails")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run one kept input")
    args = parser.parse_args()
    folder = args.folder or Path(tempfile.mkdtemp(prefix="gputop-fuzz-"))
    corpus, path, catalog = folder / "corpus", folder / "input", Catalog()
    corpus.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for number, seed in enumerate(seeds(Path(scratch))):
            (corpus / f"seed-{number}").write_bytes(seed)

    def read(data: bytes) -> None:
        flags, content = data[0] if data else 0, data[1:]
        path.write_bytes(gzip.compress(content, 1) if flags & GZIP_FLAG else content)
        try:
            recording = open_recording(path, HINTS[flags % len(HINTS)])
            session = Session(recording.origin, Config(), catalog)
            for sample in recording.samples():
                session.add(sample)
            next(recording.samples(recording.end_s() - 1), None)
        except GputopError:
            return
        if session.samples:
            json.dumps(report(session, recording.notes), allow_nan=False)
            list(host_text.summary(session, recording.notes, 80, None))

    options: dict[str, object] = {
        "max_total_time": args.seconds,
        "timeout": HANG_S,
        "max_len": MAX_INPUT_BYTES,
        "rss_limit_mb": 1024,
    }
    (folder / "words").write_text("".join(f'"{word}"\n' for word in WORDS))
    options |= {"dict": folder / "words", "artifact_prefix": f"{folder}/", "print_final_stats": 1}
    print(f"The corpus, and any input that fails, are kept in {folder}", file=sys.stderr)
    atheris.Setup(
        [sys.argv[0], *(f"-{name}={value}" for name, value in options.items()), str(args.replay or corpus)], read
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main()
