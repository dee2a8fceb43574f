"""--slurm-job and the epilog on a real Slurm of two nodes, with the rig as their driver."""

import os
import signal
from subprocess import DEVNULL

import pytest

from tests.integration.sandbox import Follower, sandbox, send, tree, until
from tests.support import GPUTOP, ROOT, rig

pytestmark = pytest.mark.integration
CONFIG = """
ClusterName=sandbox\nSlurmctldHost=login\nSlurmUser=root\nAuthInfo=socket=/run/munge.socket
StateSaveLocation=/run\nSlurmdSpoolDir=/run/%n\nSlurmdPidFile=/run/%n.pid\nSlurmctldPidFile=/run/controller.pid
SlurmctldLogFile={folder}/controller.log\nSlurmdLogFile={folder}/%n.log\nMailProg=/bin/true
ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nMpiDefault=none\nSlurmdParameters=config_overrides
SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\nGresTypes=gpu\nEpilog={folder}/epilog
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
NodeName=node1 NodeHostname=node1 Port=6821 CPUs=4 Gres=gpu:h100:4
NodeName=node2 NodeHostname=node2 Port=6822 CPUs=4 Gres=gpu:h100:4
PartitionName=main Nodes=ALL Default=YES State=UP
"""
# The first job is 1, and is given the first two GPUs.
SCENARIO = """about = "Two jobs"\ngpus = { h100-sxm = 4 }\n[[metrics]]\nutil = 95\npower_w = 600
[[process]]\nname = "a"\ncommand = "python first.py"\ngpu = [0, 1]\nmemory_mib = 9000\nenv = { SLURM_JOB_ID = 1 }
[[process]]\nname = "b"\ncommand = "python second.py"\ngpu = 2\nmemory_mib = 9000\nenv = { SLURM_JOB_ID = 2 }
"""
DRIVER = """#!/bin/sh
export LD_LIBRARY_PATH="$LD_LIBRARY_PATH" NVML_RIG_STATE="$NVML_RIG_STATE" GPUTOP_DEV_DIR="$GPUTOP_DEV_DIR"
exec "\\$@"
"""


def on(node):
    return ["unshare", "--uts", "sh", "-c", f'hostname {node}; exec "$@"', "sh"]


@pytest.fixture(scope="module")
def box():
    with sandbox() as box:
        folder = box.folder
        box.write("slurm.conf", CONFIG.format(folder=folder))
        box.write("gres.conf", "Name=gpu Type=h100 File=/run/nvidia[0-3]\n")
        epilog = (ROOT / "examples/slurm-epilog").read_text()
        box.write("epilog", epilog.replace("/usr/local/bin/gputop", str(box.gputop)).replace("/var/lib", str(folder)))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        box.run("sh", "-ec", "for n in 0 1 2 3; do mknod /run/nvidia$n c 1 3; done", check=True)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        box.run("munged", "--force", "--socket=/run/munge.socket", *files, check=True)
        box.start("slurmctld", "-D", "-c", stderr=DEVNULL)
        for node in "node1", "node2":
            box.start(*on(node), "slurmd", "-D", "-N", node, stderr=DEVNULL)
        script = f"cat > new <<END\n{DRIVER}END\nchmod +x new; mv new driver; exec sleep 3600"
        box.start(*rig(str(box.write("jobs.toml", SCENARIO))), "sh", "-c", script)
        box.driver = [until(lambda: (folder / "driver").exists() and folder / "driver")]
        box.sshd(22, box.driver)
        box.start(*box.driver, *GPUTOP, "record", "--folder", folder / "gputop", stdout=DEVNULL)
        box.ssh, box.no_ssh = ["--ssh-config", box.ssh_config()], ["--ssh-config", box.write("closed", "Port 23")]
        until(lambda: box.run("sinfo", "-h", "-o", "%T %D").stdout == "idle 2\n")
        assert submit(box, "-w", "node1", "--gres=gpu:2") == "1"
        assert submit(box, "-N2", "--gres=gpu:1", "--time=90") == "2"
        yield box


def submit(box, *options, under=(), running=1, command="sleep 900"):
    job = box.run(*under, "sbatch", "--parsable", *options, "--wrap", command, check=True).stdout.strip()
    until(lambda: box.run("squeue", "-hr", "-j", job, "-o", "%T").stdout.count("RUNNING") >= running)
    return job


@pytest.fixture(autouse=True)
def only_the_first_two_jobs_stay_and_no_step(box):
    yield
    until(lambda: "gputop" not in box.run("squeue", "--steps").stdout, within_s=10)
    if others := set(box.run("squeue", "-h", "-o", "%A").stdout.split()) - {"1", "2"}:
        box.run("scancel", *others)
    until(lambda: sorted(box.run("squeue", "-h", "-o", "%A%t").stdout.split()) == ["1R", "2R"])


def gpus(report):
    return [(gpu["host"], gpu["index"]) for gpu in report["gpus"]]


@pytest.mark.parametrize("way", ["ssh", "srun"])
def test_a_job_is_found_by_its_id_with_its_own_gpus_and_the_time_left(box, way):
    report = box.report("--slurm-job", 2, *(box.ssh if way == "ssh" else box.no_ssh), under=box.driver)
    assert gpus(report) == [("node1", 2), ("node2", 0)]
    assert [process["command"] for process in report["processes"] if process["host"] == "node1"] == ["python second.py"]
    for host in report["hosts"]:
        assert (host["via"], host["slurm_job"]) == (way, "2")
        assert 80 * 60 < host["slurm_ends_s"] - report["time_s"] <= 90 * 60 + 2


@pytest.mark.parametrize(
    ("options", "count", "in_steps"),
    [
        (["-w", "node2", "--ntasks=2", "--gpus-per-task=1"], 2, 2),
        (["-N2", "--gpus=2"], 2, 2),
        (["-N2", "--gpus=4", "--ntasks=2"], 4, 2),  # one and three, of which this Slurm gives a step one
    ],
)
def test_a_step_gets_the_gpus_on_its_node_however_the_job_asked_for_them(box, options, count, in_steps):
    job = submit(box, *options)
    told = box.folder / f"told{job}"
    command = f'echo "$SLURM_STEP_GPUS" >> {told}; exec {box.gputop}'
    report = box.report("--slurm-job", job, "--slurm-via=srun", "--remote-command", command, under=box.driver)
    assert [host["reason"] for host in report["hosts"] if host["status"] != "ok"] == []
    assert (len(gpus(report)), len(told.read_text().replace(",", " ").split())) == (count, in_steps)


def test_this_machines_own_node_needs_no_ssh(box):
    report = box.report("--slurm-job", 1, *box.no_ssh, under=[*on("node1"), *box.driver])
    assert gpus(report) == [("node1", 0), ("node1", 1)]
    assert report["hosts"][0]["via"] == "local"


def test_an_array_and_one_of_its_tasks(box):
    job = submit(box, "--array=0-3", "-w", "node2", "--gres=gpu:1", running=3)
    assert gpus(box.report("--slurm-job", job, *box.ssh)) == [(f"node2/{job}_{n}", n + 1) for n in range(3)]
    assert gpus(box.report("--slurm-job", f"{job}_1", "--slurm-via", "srun", under=box.driver)) == [("node2", 2)]
    assert "waiting to run" in box.report("--slurm-job", f"{job}_3", status=3)["error"]["message"]


def test_a_heterogeneous_job_and_one_of_its_components(box):
    job = submit(box, "-w", "node1", "--gres=gpu:1", ":", "-w", "node2", "--gres=gpu:2")
    whole = box.report("--slurm-job", job, "--slurm-via", "srun", under=box.driver)
    assert gpus(whole) == [("node1", 3), ("node2", 1), ("node2", 2)], whole["hosts"]
    assert gpus(box.report("--slurm-job", f"{job}+1", *box.ssh)) == [("node2", 1), ("node2", 2)]


def test_jobs_that_cannot_be_watched_say_why(box):
    without, pending = submit(box, "-w", "node2"), submit(box, "--gres=gpu:4", running=0)
    assert box.report("--slurm-job", pending, status=3)["error"]["code"] == "job-pending"
    assert box.report("--slurm-job", without, *box.ssh, status=2)["error"]["code"] == "no-gpu"
    assert box.report("--slurm-job", 999, status=2)["error"]["code"] == "no-such-job"
    box.run("scancel", pending)
    assert "has ended (CANCELLED)" in box.report("--slurm-job", pending, status=3)["error"]["message"]


def test_the_watch_ends_with_the_job(box):
    job = submit(box, "-w", "node2", "--gres=gpu:1")
    watch = Follower(box, "--slurm-job", job, "--slurm-via", "srun", under=box.driver)
    watch.until(lambda hosts: hosts["node2"]["status"] == "ok")
    box.run("scancel", job)
    assert watch.process.wait(40) == 0 and f"Job {job} has ended" in watch.process.stderr.read()


def test_a_gputop_that_is_killed_leaves_no_step_and_the_job_running(box):
    watch = Follower(box, "--slurm-job", 1, "--slurm-via", "srun", under=box.driver)
    watch.until(lambda hosts: hosts["node1"]["status"] == "ok")
    assert "gputop" in box.run("squeue", "--steps").stdout
    send(tree(watch.process)[1:2], signal.SIGKILL)


def test_the_epilog_leaves_a_report_as_the_jobs_user_and_follows_no_link_as_root(box):
    os.chown(home := box.folder / "ada", 1001, 1001)
    ada = ["setpriv", "--reuid=1001", "--regid=1001", "--clear-groups"]
    (home / "trap.out.node1.html").symlink_to(box.folder / "roots")
    for output in "a $(b).out", "trap.out":
        job = submit(box, "-w", "node1", "--gres=gpu:1", "-o", home / output, under=ada, command="sleep 7")
        until(lambda job=job: not box.run("squeue", "-h", "-j", job).stdout)
    page = home / "a $(b).out.node1.html"
    assert page.stat().st_uid == 1001 and "H100" in page.read_text()
    assert "first.py" not in page.read_text() and "second.py" not in page.read_text()
    assert not (box.folder / "roots").exists() and "drain" not in box.run("sinfo").stdout
