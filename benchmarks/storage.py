"""A simulated day of eight busy H100s at 1 s: its size, how soon a minute opens, and whether it reads back.

PYTHONPATH=tests/rig python -m benchmarks.storage
"""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks import seeking
from benchmarks.tables import print_header, print_row
from gputop.advisor.session.session import Session
from gputop.catalog import Catalog
from gputop.collectors.files import open_recording
from gputop.config import Config
from gputop.recording.snapshot.export import Export
from gputop.recording.spool import Spool
from gputop.render.json_report.host import report
from gputop.samples import Origin
from scripts.make_demos import PRETRAIN
from scripts.simulate import H100, simulate

DAY_S = 86_400
BUDGET_MB = 40


def main() -> int:
    origin, catalog = Origin(simulated=True), Catalog()
    with tempfile.TemporaryDirectory() as folder:
        exported, saved = Path(folder, "exported"), Path(folder, "saved")
        live, export, spool = Session(origin, Config(), catalog), Export(exported, origin), Spool(origin, 256e6)
        for sample in simulate(H100, 8, [PRETRAIN._replace(gpus=range(8), start_s=0)], DAY_S):
            for consumer in (live, export, spool):
                consumer.add(sample)
        export.close()
        spool.saver()(saved)
        sizes_mb = [path.stat().st_size / 1e6 for path in (exported, saved)]
        print_header("A simulated day of eight GPUs", "Measured")
        print_row("Size of the file", f"{max(sizes_mb):.1f} MB")

        opens_in_time = seeking.measure(exported)

        began, replayed = time.monotonic(), Session(origin, Config(), catalog)
        for sample in open_recording(saved).samples():
            replayed.add(sample)
        same = report(replayed) == report(live)
        print_row("Reading all of it and advising on it", f"{time.monotonic() - began:.0f} s")
        print(f"\nThe report equals the live session's: {same}")
    return int(max(sizes_mb) >= BUDGET_MB or not same or not opens_in_time)


if __name__ == "__main__":
    sys.exit(main())
