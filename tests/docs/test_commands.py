"""Run every gputop command in the docs in a shell, on the simulated driver.

ssh, Slurm, the training script, the inference server and the process that `bench` measures in are stand-ins.
The commands that need a Prometheus are run by tests/integration/test_prometheus.py.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gputop.cli.main import main
from gputop.recording.recorder.folder import Segment, default_folder
from gputop.recording.snapshot.export import Export
from gputop.samples import Origin
from scripts.simulate import A100, Work, level, simulate
from tests.docs.examples import code_blocks, shell_commands
from tests.fake_bench import H100, python_that
from tests.fake_server import LOADS, Model, in_real_time, serving
from tests.support import GPUTOP, ROOT, rig

MACHINE = """
gpus = { h100-sxm = 4 }
[[process]]
name = "train"
command = "python train.py"
gpu = 3
memory_mib = 20000
"""
SLURM_JOB = f"4242|4242|RUNNING|{os.getuid()}|gpu01|1-02:03:04|2026-01-31T03:00:00|None"
PROGRAMS = {
    "gputop": f'exec {shlex.join(GPUTOP)} "$@"',
    "python": f'exec {sys.executable} "$@"',
    "ssh": 'while [ "$1" != -- ]; do shift; done; shift 2; exec sh -c "$*"',
    "squeue": f"echo '{SLURM_JOB}'",
    "scontrol": "[ $1 = show ] || echo 'JobId=4242 JobName=x\n   Nodes=gpu01 CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:3)'",
}
TRAINING_SCRIPT = f"""
import os, runpy, sys
batch = sys.argv[sys.argv.index("--batch-size") + 1] if "--batch-size" in sys.argv else 32
os.makedirs(os.environ["GPUTOP_FEED"], mode=0o700, exist_ok=True)
sys.argv[1:] = [f"batch={{batch}}", "reports=10"]
runpy.run_path({str(ROOT / "tests/fake_job.py")!r})
"""

# What a reader would replace with their own, and long waits made short.
REPLACEMENTS = {
    "-p 4242": "-p {pid:train}",
    "-u alice": "-u $(id -un)",
    r"--duration \d+": "--duration 1",
    r"--budget \d+m": "--budget 10s",
    "examples/train.py": "train.py",
    "^gputop serve": "gputop serve --listen 127.0.0.1:0",
}
RUNS_UNTIL_STOPPED = re.compile(
    r"gputop (serve|--json --follow|record( --server.*)?$|advise( (-p|--server|--ssh).*)?$)"
)


def write_program(name, script):
    Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
    Path("bin", name).chmod(0o755)


def write_snapshot(path, began_s):
    export = Export(path, Origin(simulated=True))
    samples = list(simulate(A100, 1, [Work("python train.py", level(95), level(30_000))], 60))
    for sample in samples:
        export.add(sample._replace(time_s=sample.time_s - samples[0].time_s + began_s))
    export.close()


@pytest.fixture
def user_folder(tmp_path, monkeypatch, config_dir):
    """A working folder with the programs, files and history that the examples take for granted."""
    Path("bin").mkdir()
    for name, script in PROGRAMS.items():
        write_program(name, script)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")))  # the built rig
    monkeypatch.setenv("HOME", str(tmp_path))
    Path(".config/systemd/user").mkdir(parents=True)
    Path("examples").symlink_to(ROOT / "examples")
    Path("train.py").write_text(TRAINING_SCRIPT)
    Path("hosts.txt").write_text("gpu01\ngpu02\n")
    (config_dir / "config.yaml").write_text("alert_command: [cat]\n")

    an_hour_ago_s = int(time.time()) - 3600
    default_folder().mkdir(parents=True, mode=0o700)
    write_snapshot(Segment.of(default_folder(), 1, an_hour_ago_s).path, an_hour_ago_s)
    write_snapshot(Path("sample.jsonl.gz"), an_hour_ago_s)
    assert main(["export", "sample.jsonl.gz", "--output", "sample.csv"]) == 0


def provide_input_files(command):
    without_outputs = re.sub(r"--(export|output) \S+", "", command)
    for name, ending in re.findall(r"(\w+)(\.jsonl\.gz|\.csv)", without_outputs):
        shutil.copy(f"sample{ending}", name + ending)


def adapted(command, server_url):
    if RUNS_UNTIL_STOPPED.match(command):
        command += " --duration 1"
    if command.startswith("gputop bench") and "--history" not in command:
        command += f" --python {python_that(H100, 'torch-python')}"
    for pattern, replacement in REPLACEMENTS.items():
        command = re.sub(pattern, replacement, command)
    return command.replace("localhost:8000", server_url)


@pytest.mark.parametrize("command", [command for command in shell_commands() if "--prometheus" not in command])
def test_a_command_in_the_docs_succeeds(command, user_folder):
    provide_input_files(command)
    with serving(in_real_time(Model(**LOADS["healthy"]))) as server_url:
        shell = [*rig(MACHINE, at=30), "sh", "-c", adapted(command, server_url)]
        done = subprocess.run(shell, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_guides_python_example_runs(user_folder):
    (example,) = code_blocks((ROOT / "docs/guide/script.md").read_text(), "python")
    shutil.copy(ROOT / "snapshots/starved.jsonl.gz", "run.jsonl.gz")
    done = subprocess.run([*rig(MACHINE), sys.executable, "-c", example], capture_output=True, text=True, check=True)
    assert "3 ok" in done.stdout and "warning" in done.stdout


@pytest.mark.parametrize("page", ["guide/shared-server", "reference/config", "reference/recorder"])
def test_the_config_in_the_docs_is_accepted(page, config_dir):
    config = code_blocks((ROOT / f"docs/{page}.md").read_text(), "yaml")[0]
    (config_dir / "config.yaml").write_text(config)
    assert main(["catalog", "t4"]) == 0
