"""`gputop --json` is as quick as what it leaves out."""

import json
import subprocess
import sys

from tests.support import rig

HEAVY = """asyncio dataclasses hashlib yaml rich textual torch gputop.render.lines gputop.recording
gputop.estimate.speed gputop.advisor.gpu_choice.ranking gputop.advisor.fleet gputop.cli.live_monitor"""
SCRIPT = "import sys; from gputop.cli.main import main; main(['--json']); print(*sys.modules, file=sys.stderr)"


def test_a_report_of_this_instant_imports_nothing_heavy():
    command = [*rig("h100x8-training", at=20), sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    gpus = json.loads(done.stdout)["gpus"]
    assert [(gpu["catalog_id"], gpu["now"]["pcie_rx_mibs"] > 0) for gpu in gpus] == [("h100-sxm5-80gb", True)] * 8
    assert "pynvml" in done.stderr.split() and set(HEAVY.split()) & set(done.stderr.split()) == set()


def test_the_driver_is_started_before_psutil_and_the_advisors_session_are_imported():
    script = "import sys, gputop.cli.main, gputop.cli.instant_report; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "pynvml" in loaded and not {
        "psutil",
        "gputop.advisor.session.session",
        "gputop.collectors.jobs.processes",
    } & set(loaded)
