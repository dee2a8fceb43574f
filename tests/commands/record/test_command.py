import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gputop.cli.main import main
from gputop.commands.record.systemd import UNIT, unit_text
from gputop.recording.recorder.folder import LOCK_NAME, default_folder, recorder_in
from gputop.recording.recorder.history import RecordedHistory
from gputop.recording.recorder.timeline import place_segments
from tests.support import GPUTOP, ROOT, rig


def start(*arguments, under):
    process = subprocess.Popen([*under, *GPUTOP, "record", *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert str(default_folder()) in process.stderr.readline().decode()
    return process, int((default_folder() / LOCK_NAME).read_text())


def ask(capsys, *argv):
    main([*argv, "--json"])
    return json.loads(capsys.readouterr().out)


def test_sigkill_loses_at_most_five_seconds_and_frees_the_folder(capsys):
    process, pid = start("--interval", "0.5", under=rig("t4-saturated"))
    with process:
        time.sleep(6)
        assert recorder_in(default_folder()) == f"a recorder is running (pid {pid})"
        killed_s = time.time()
        os.kill(pid, signal.SIGKILL)
    report = ask(capsys, "replay", "--since", "3h")
    assert killed_s - report["time_s"] <= 5 and report["notes"] == []
    assert recorder_in(default_folder()) is None


def test_an_event_is_printed_journalled_and_sent_and_sigterm_ends_it_cleanly(config_dir, capsys):
    (config_dir / "config.yaml").write_text("alert_command: [tee, -a, alerts]\nalert_severity: critical")
    process, pid = start("--json", under=rig("gpu-lost", at=21))
    with process:
        printed = json.loads(process.stdout.readline())
        os.kill(pid, signal.SIGTERM)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 0
    assert ask(capsys, "advise", str(place_segments(default_folder())[0].segment.path))["notes"] == []
    fault = json.loads(Path("alerts").read_text().splitlines()[-1])
    assert (fault["rule"], fault["severity"], fault["gpus"]) == ("gpu-fault", "critical", [2])
    assert printed in ask(capsys, "record", "--events")["events"]
    assert RecordedHistory(place_segments(default_folder())).known_marks()[-1].text == "GPU 2 is lost"
    main(["record", "--since", "1h"])
    assert re.search(r"critical +GPU 2 is lost\n.*Nothing was recorded from", capsys.readouterr().out, re.DOTALL)


def test_a_live_export_that_fills_the_disk_warns_once_and_the_watch_goes_on():
    code = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (1500, 1500)); from gputop.cli.main import run; run()"
    flags = ["--json", "--export", "x.gz", "--interval", "0.2", "--duration", "1"]
    done = subprocess.run([*rig("h100x8-training", 20), sys.executable, "-B", "-c", code, *flags], capture_output=True)
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr, len(report["notes"])) == (2, b"", 1) and report["duration_s"] > 0.8
    assert "Cannot write x.gz" in report["notes"][0]


def test_the_alert_command_can_be_tried(config_dir, capsys):
    assert "has no alert_command" in ask(capsys, "record", "--test-alert")["error"]["message"]
    (config_dir / "config.yaml").write_text("alert_command: cat > got")
    assert ask(capsys, "record", "--test-alert") == json.loads(Path("got").read_text())
    (config_dir / "config.yaml").write_text("alert_command: exit 7")
    assert "exited with 7" in ask(capsys, "record", "--test-alert")["error"]["message"]


@pytest.mark.parametrize("line", ["alert_command: [sleep, 5]", "alert_command: []", "record_mb: 0", "record_folder: x"])
def test_a_bad_setting_is_refused_by_name(line, config_dir, capsys):
    (config_dir / "config.yaml").write_text(line)
    assert f"{line.split(':')[0]} must be" in ask(capsys, "record")["error"]["message"]


def test_the_unit_runs_this_gputop_with_its_flags_quoted_for_systemd(capsys):
    text = ask(capsys, "record", "--print-unit", "--folder", '/a b/100%/$x"\n')["unit"]
    assert f'{sys.executable} -m gputop record "--folder=/a b/100%%/$$x\\x22\\x0a"\n' in text
    scraping = ask(capsys, "record", "--print-unit", "--server-metrics", "127.0.0.1:8000")["unit"]
    assert ' record "--server-metrics=127.0.0.1:8000"\n' in scraping
    assert 'ExecStart=/usr/bin/env "/o\'b/python" x\n' in unit_text(["/o'b/python", "x"], {})
    example = UNIT.format(command="%h/.local/bin/gputop record", environment="")
    assert (ROOT / "examples/gputop-record.service").read_text() == example
