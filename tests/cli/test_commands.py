import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gputop.cli.arguments import parse_arguments
from gputop.commands.doctor.torch_build import TorchBuild
from gputop.commands.doctor.torch_checks import torch_mismatches
from gputop.recording.snapshot.export import Export
from gputop.samples import Device, Gpu, Origin
from scripts.make_demos import PRETRAIN, STARVED
from scripts.simulate import A100, simulate
from tests.support import GPUTOP, report, rig, run

NO_DRIVER = 'gpus = { t4 = 1 }\nfault = [{ calls = ["nvmlInit*"], error = "DRIVER_NOT_LOADED" }]'
SHORT_JOB = """gpus = { t4 = 2 }
process = [{ name = "job", command = "python brief.py", gpu = 1, memory_mib = 900, exit = 10 }]"""


@pytest.mark.parametrize(
    ("scenario", "arguments", "status", "code", "cause"),
    [
        ("driver-mismatch", [], 3, "driver-mismatch", "version mismatch"),
        ("driver-mismatch", ["--or-demo"], 3, "driver-mismatch", "Reboot"),
        (NO_DRIVER, [], 3, "no-driver", "No NVIDIA driver"),
        ("h100x8-idle", ["-p", "4199999"], 2, "no-such-process", "4199999"),
        ("h100x8-idle", ["--config", "broken.yaml"], 2, "bad-config", "broken.yaml: line 1"),
        ("h100x8-idle", ["--export", "missing/x.gz"], 2, "cannot-write", "No such file"),
        ("h100x8-idle", ["--export", "broken.yaml"], 2, "file-exists", "--force"),
        ("h100x8-idle", ["-o", "9"], 2, "no-such-gpu", "0-7"),
        ("h100x8-idle", ["--interval", "nan"], 2, "usage", "--interval"),
        ("h100x8-idle", ["--inter", "1"], 2, "usage", "--inter"),
        ("h100x8-idle", ["advise", "absent.csv"], 2, "cannot-read", "absent.csv"),
        ("h100x8-idle", ["--demo", "nope"], 2, "unknown-demo", "starved"),
    ],
)
def test_a_problem_gives_one_message_and_its_exit_status(scenario, arguments, status, code, cause):
    Path("broken.yaml").write_text("a: b: c")
    done = run(*arguments, under=rig(scenario))
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1) and cause in done.stderr
    done = run("--json", *arguments, under=rig(scenario))
    assert (done.returncode, json.loads(done.stdout)["error"]["code"]) == (status, code)
    assert Path("broken.yaml").read_text() == "a: b: c"


def test_the_demo_stands_in_only_when_asked_and_says_so():
    done = run("--or-demo", under=rig(NO_DRIVER))
    assert done.returncode == 0 and "No NVIDIA driver" in done.stderr and "SIMULATED" in done.stdout
    assert report("--demo", "leak")["simulated"] is True


def test_flags_work_on_either_side_and_never_swallow_a_command_or_a_file():
    args = parse_arguments(["-o", "1,2", "--export", "advise", "-u", "advise", "f", "-o", "3", "--json", "-m"])
    assert (args.command, str(args.file), args.export) == ("advise", "f", "advise")
    assert (sorted(args.only), args.user, args.json) == ([1, 2, 3], [""], True)


def test_only_visible_and_user_narrow_the_report(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,2")
    found = report("-ov", "-u", under=rig("h100x8-training", at=20))
    assert [gpu["index"] for gpu in found["gpus"]] == [2, 6] == [p["gpu"] for p in found["processes"]]
    assert report("-u", "nobody-here", under=rig("h100x8-training", at=20))["processes"] == []


def test_the_config_gives_defaults_and_flags_override_them(config_dir):
    (config_dir / "config.yaml").write_text("price: 1.5\nascii: true")
    gpu = report(under=rig("idle-holder"))["gpus"][0]
    assert (gpu["usd_per_hour"], gpu["price_source"]) == (1.5, "user")
    frame = run("--price", 2, under=rig("idle-holder")).stdout
    assert frame.isascii() and "$2.00/h" in frame and "~list" not in frame


def test_follow_prints_one_report_a_line():
    lines = run("--json", "--follow", "--duration", 3, under=rig("idle-holder")).stdout.splitlines()
    samples = [json.loads(line)["gpus"][0]["summary"]["samples"] for line in lines]
    assert len(samples) > 1 and samples == list(range(1, len(lines) + 1))


def test_a_streamed_snapshot_ends_whole_on_sigterm():
    with subprocess.Popen([*rig("idle-holder"), *GPUTOP, "--export", "-"], stdout=subprocess.PIPE) as process:
        head = process.stdout.readline() + process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        Path("stream").write_bytes(head + process.stdout.read())
    found = report("replay", "stream")
    assert process.returncode == 0 and found["notes"] == [] and found["gpus"][0]["summary"]["samples"] > 0


def test_a_closed_pipe_is_no_error():
    command = [*rig("idle-holder"), *GPUTOP, "--json", "--follow", "--interval", "0.1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_attaching_ends_with_the_job_and_a_summary():
    done = run("-p", "{pid:job}", "--duration", 100, "--export", "job.gz", under=rig(SHORT_JOB))
    assert done.returncode == 0 and "The job has ended" in done.stdout
    assert "python brief.py" in done.stdout and "900 MiB" in done.stdout
    found = report("advise", "job.gz")
    assert [gpu["index"] for gpu in found["gpus"]] == [1] and found["jobs"][0]["ended_s"] is not None


def test_fail_on_judges_the_whole_session():
    assert run("advise", "--demo", "leak", "--fail-on", "critical").returncode == 1
    assert run("advise", "--demo", "fp32", "--fail-on", "warning").returncode == 0
    assert run("advise", "--demo", "fp32", "--fail-on", "suggestion").returncode == 1


def test_live_fail_on_watches_until_it_can_judge():
    done = run("--fail-on", "warning", under=rig("rtx4090-leak"))
    assert done.returncode == 1 and "Out of memory" in done.stdout


def test_json_imports_neither_textual_nor_torch():
    done = run("--json", under=rig("idle-holder"), env=dict(os.environ, PYTHONPROFILEIMPORTTIME="1"))
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "pynvml" in imported and imported.isdisjoint({"textual", "torch"})


def test_doctor_says_what_is_unreadable_and_finds_a_torch_that_the_driver_cannot_run(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/torch.py").write_text("__version__ = '9.9'\nclass version: cuda = '12.8'\nclass _C: pass")
    environment = dict(os.environ, PYTHONPATH=str(tmp_path / "site"))
    done = run("doctor", "--json", "--python", sys.executable, under=rig("t4-container"), env=environment)
    checks = json.loads(done.stdout)["checks"]
    assert done.returncode == 1
    text = "\n".join(f"{check['status']} {check['detail']}" for check in checks)
    assert "too old for it: GPM counters" in text and "1 placed by inference, 2 not visible" in text
    assert "error needs CUDA 12.8 and the driver offers 11.4" in text


def test_doctor_goes_on_without_a_driver():
    done = run("doctor", under=rig("driver-mismatch"))
    assert done.returncode == 3 and "mismatch" in done.stdout and "torch" in done.stdout


@pytest.mark.parametrize(
    ("capability", "built", "runs"),
    [(8.9, "sm_80 sm_90", True), (12.0, "sm_80 sm_90a", False), (12.0, "compute_90", True), (6.1, "sm_70", False)],
)
def test_a_torch_without_kernels_for_the_card_is_an_error(capability, built, runs):
    found = torch_mismatches(
        TorchBuild("2", "12.1", built.split()), "12.4", [Gpu(Device(0, compute_capability=capability))]
    )
    assert [check.status for check in found] == ([] if runs else ["error"])


def test_a_lost_gpu_fails_a_check_and_a_check_that_judged_nothing_says_so():
    done = run("--json", "--fail-on", "critical", "--duration", 0, under=rig("gpu-lost", at=30))
    assert done.returncode == 1 and json.loads(done.stdout)["advice"][0]["gpus"] == [2]
    done = run("--fail-on", "warning", "--duration", 0, under=rig("a100-starved"))
    assert done.returncode == 3 and "could not judge" in done.stderr


def test_advice_follows_the_user_filter():
    assert {advice["gpus"][0] for advice in report("--demo", "-u", "nlp")["advice"]} == {5}


def test_attaching_to_a_recording_stops_with_that_job():
    export = Export(Path("two.gz"), Origin())
    for sample in simulate(A100, 1, [STARVED._replace(end_s=100), PRETRAIN._replace(gpus=(0,), start_s=100)], 200):
        export.add(sample)
    export.close()
    found = report("advise", "two.gz", "-p", 4200)
    assert found["gpus"][0]["summary"]["memory_used_bytes_max"] == 27400 * 2**20
    assert (found["advice"][0]["rule"], found["jobs"][0]["ended_s"]) == ("input-starved", 100)


def test_a_disk_that_is_full_from_the_start_gives_one_warning_and_the_monitoring_goes_on():
    done = run(
        "--json", "--follow", "--duration", 0.6, "--interval", 0.2, "--export", "/dev/full", under=rig("a100-mig")
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "No space" in done.stderr
    assert len(done.stdout.splitlines()) >= 2
