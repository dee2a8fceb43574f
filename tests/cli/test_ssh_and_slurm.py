"""With stand-ins for ssh and Slurm's tools, which run the real script here. tests/integration has the real ones."""

import json
import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from gputop.advisor.fleet.fleet import Fleet
from gputop.cli.main import main
from gputop.collectors.slurm import job
from gputop.recording.snapshot.codec import Encoder, header_line
from gputop.samples import Device, Gpu, Host, MigInstance, Origin, Placement, Process, Reading, Sample, Usage
from gputop.watch import fleet as watch
from tests.fake_smi import NVIDIA_SMI
from tests.integration.sandbox import until

TOOLS = "sh bash sed tr head grep paste cut ps pgrep sleep date cat readlink stdbuf"
SSH = """#!/bin/sh
echo "$@" >> calls; while [ "$1" != -- ]; do shift; done
[ -d "$2" ] || { echo "ml@$2: Permission denied (publickey)." >&2; exit 255; }
export HOME=$PWD/$2; [ ! -f "$2/job" ] || export SLURM_JOB_ID=$(cat "$2/job"); shift 2; exec sh -c "$*"
"""
SRUN = """#!/bin/sh
echo srun "$@" >> calls; export HOME=$PWD/step; while [ "$1" != sh ]; do shift; done; exec "$@"
"""


def program(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    Path(path).chmod(0o755)


@pytest.fixture(autouse=True)
def tools(tmp_path, monkeypatch):
    program("bin/ssh", SSH)
    for name in TOOLS.split():
        Path("bin", name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "no-python"))
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@pytest.fixture
def gputop(capsys):
    def run(*arguments, status=0):
        assert main(["--json", *arguments]) == status, capsys.readouterr()
        return json.loads(capsys.readouterr().out)

    return run


def host(name, minors=range(4), used=(), mig=(), simulated=False, path=".local/bin/gputop"):
    """Its gputop gives one sample. Job 12 has a process on the GPUs that are `used`."""
    gpus = [Gpu(Device(n, minor=minor), Reading(50), mig=mig * (n == 0)) for n, minor in enumerate(minors)]
    census = (Process(7, "7", "train", slurm_job="12"),), (Usage(7),), tuple(Placement(7, n) for n in used)
    header = header_line(Origin(simulated))
    stream = header + Encoder(header).encode(Sample(5, Host("vm"), tuple(gpus), *(census if used else ())))
    program(f"{name}/{path}", f"#!/bin/sh\ncat <<'END'\n{stream.decode()}END\nexec sleep 60")


def shown(report):
    return [(gpu["host"], gpu["index"]) for gpu in report["gpus"]]


def test_hosts_are_read_narrowed_and_labelled_and_those_that_cannot_be_say_why(gputop):
    host("n1"), host("n2", simulated=True)
    program("bin/gputop", "#!/bin/sh\necho 'unknown option'; exit 1")  # someone else's, and first on PATH
    program("bare/bin/nvidia-smi", '#!/bin/sh\necho "NVIDIA-SMI has failed because it couldn\'t communicate"; exit 9')
    Path("hosts").write_text("bare slots=8\nlocked")
    report = gputop("--ssh", "n[1-2]", "--hosts", "hosts", "-o", "1,7")
    assert shown(report) == [("n1", 1), ("n2", 1)] and report["simulated"] and "no GPU 7" in report["notes"][0]
    bare, locked, *_ = report["hosts"]
    assert "NVIDIA-SMI has failed" in bare["reason"] and "key was refused" in locked["reason"]
    calls = Path("calls").read_text()
    assert calls.count("BatchMode=yes") == calls.count("\n") >= 4 and "HostKey" not in calls


def test_a_stream_of_reports_does_not_wait_for_a_host_that_hangs(capsys, monkeypatch):
    program("n1/bin/nvidia-smi", NVIDIA_SMI), program("n2/bin/gputop", "#!/bin/sh\nexec sleep 60")
    monkeypatch.setattr(watch, "SLOW_HOSTS_AWAITED_S", 0.1)
    assert main(["--ssh", "n1,n2", "--json", "--follow", "--interval", "0.1", "--duration", "0.3"]) == 0
    first = json.loads(capsys.readouterr().out.splitlines()[0])
    assert [each["status"] for each in first["hosts"]] == ["ok", "connecting"]


def test_the_remote_command_is_a_shells_and_may_come_from_the_config(gputop, config_dir):
    host("n1", path="my env/gputop")
    (config_dir / "config.yaml").write_text("""remote_command: "cd ~ && ./'my env'/gputop" """)
    assert len(gputop("--ssh", "n1")["gpus"]) == 4
    error = gputop("--ssh", "n1", "--remote-command", "~/gone", status=3)["error"]
    assert "The remote command failed" in error["message"] and "gone" in error["message"]


def test_an_old_drivers_nvidia_smi_gives_readings_and_processes_and_ends_with_gputop(gputop, monkeypatch, tmp_path):
    program("n1/bin/nvidia-smi", NVIDIA_SMI)
    monkeypatch.setenv("SMI_PID", str(os.getpid()))
    report = gputop("--ssh", "n1", "--interval", "0.1", "--duration", "0.3")
    now, (process,) = report["gpus"][0]["now"], report["processes"]
    assert (now["util_pct"], now["power_w"], now["memory_used_bytes"]) == (97, 281.5, 30011 * 2**20)
    assert (now["throttle"], now["temperature_c"]) == (["power_cap"], None)
    assert (process["pid"], process["gpu"], process["user"]) == (os.getpid(), 0, psutil.Process().username())
    until(lambda: [p.pid for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(tmp_path)] == [os.getpid()], 4)


def slurm(gres="gpu:h100:2(IDX:1-2)", state="RUNNING", uid=None, nodes="n1"):
    row = f"12|12|{state}|{os.getuid() if uid is None else uid}|{nodes}|1-02:03:04|2026-01-31T03:00:00|Resources"
    program("bin/squeue", f"#!/bin/sh\necho squeue >> calls; echo '{row}'")
    details = f"JobId=12 JobName=x\n   JOB_GRES=gpu:2\n     Nodes={nodes} CPU_IDs=0-7 Mem=1000 GRES={gres}"
    program("bin/scontrol", f"#!/bin/sh\n[ $1 = show ] || echo '{details}'")
    program("bin/srun", SRUN)


@pytest.mark.parametrize(
    ("gres", "node", "indices"),
    [
        ("gpu:h100:2(IDX:1-2)", {}, [1, 2]),
        ("nic:1(IDX:1),gpu:a:1(IDX:0),gpu:b:2(IDX:2,3)", {}, [0, 2, 3]),
        ("gpu(IDX:5,7)", {"minors": (5, 7)}, [0, 1]),  # in the job's device cgroup
        ("gpu:1(IDX:0)", {"minors": (2, 3, 0, 1), "used": [2]}, [2]),
        ("gpu:1(IDX:0)", {"minors": (2, 3, 0, 1), "used": [0]}, [0]),
        ("gpu:2(IDX:0-1)", {"minors": (0, 2, 1, 3)}, [0]),  # the second cannot be told yet
        ("gpu:1(IDX:3)", {"mig": tuple(map(MigInstance, range(3)))}, [1]),
        ("shard:2(0/8,0/8,2/8,0/8)", {}, [2]),
        ("", {"used": [3]}, [3]),
    ],
)
def test_only_the_jobs_gpus_are_shown_with_its_time_left(gputop, gres, node, indices):
    slurm(gres), host("n1", **node)
    report = gputop("--slurm-job", "12")
    assert shown(report) == [("n1", index) for index in indices]
    assert report["hosts"][0]["slurm_ends_s"] - report["time_s"] == pytest.approx(93784, abs=30)


def test_the_title_shows_the_time_left(capsys):
    slurm(), host("n1")
    assert main(["--slurm-job", "12", "--once"]) == 0 and "1d02 left" in capsys.readouterr().out


def test_srun_is_used_where_ssh_is_refused_or_is_put_in_another_job(gputop):
    slurm(nodes="n[1-3]"), host("n1"), host("n2", minors=(0, 3)), host("step")
    Path("n2/job").write_text("13")
    assert [each["via"] for each in gputop("--slurm-job", "12")["hosts"]] == ["ssh", "srun", "srun"]
    calls = Path("calls").read_text()
    assert "--jobid=12 --nodelist=n3 --overlap" in calls and calls.count("squeue") == 1


def test_no_step_is_tried_in_another_users_job(gputop, monkeypatch):
    slurm(uid=1001)
    monkeypatch.setattr(os, "getuid", lambda: 1002)
    assert "key was refused" in gputop("--slurm-job", "12", status=3)["error"]["message"]
    assert "srun" not in Path("calls").read_text()


def test_the_watch_outlasts_a_controller_that_is_down_and_ends_with_the_job(gputop, monkeypatch):
    slurm(), host("n1")
    monkeypatch.setattr(job, "ASK_EVERY_S", 0.1)
    start, add = Path("bin/squeue").read_text(), Fleet.add
    down = "#!/bin/sh\necho 'Unable to contact slurm controller' >&2; cat ended > bin/squeue; exit 1"
    program("ended", start.replace("RUNNING", "TIMEOUT"))

    def add_and_stop_the_controller(fleet, sample):
        if sample.host.status == "ok":
            program("bin/next", down)
            os.replace("bin/next", "bin/squeue")
        add(fleet, sample)

    monkeypatch.setattr(Fleet, "add", add_and_stop_the_controller)
    notes = gputop("--slurm-job", "12", "--duration", "60", "--interval", "0.1")["notes"]
    assert "Unable to contact" in notes[0] and notes[1] == "Job 12 has ended (TIMEOUT)."


@pytest.mark.parametrize(
    ("setting", "status", "words"),
    [
        ({"state": "PENDING"}, 3, "waiting to run (Resources). It may start at 2026-01-31 03:00:00."),
        ({"state": "FAILED"}, 3, "has ended (FAILED)"),
        ({"gres": ""}, 2, "no GPUs, and none of its processes is on one"),
        (None, 3, "squeue is not on PATH"),
    ],
)
def test_a_job_that_cannot_be_watched_says_why(gputop, setting, status, words):
    if setting:
        slurm(**setting), host("n1")
    assert words in gputop("--slurm-job", "12", status=status)["error"]["message"]


def test_a_job_id_is_never_an_option(gputop):
    assert "not the id" in gputop("--slurm-job=--me", status=2)["error"]["message"]
