import gzip
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from gputop.collectors.host.cgroups import parse_cgroups
from gputop.collectors.jobs.control import send_signal
from gputop.collectors.jobs.grouping import slurm_job_of
from gputop.collectors.jobs.processes import ProcessReader
from gputop.errors import GputopError
from gputop.samples import Device, Gpu, MigInstance, Placement, Process
from gputop.visible_gpus import visible_gpus
from tests.support import MIB, RIG_SECRETS, report, rig, run


def jobs_of(processes):
    tables = "".join(f"[[process]]\n{table}\n" for table in processes)
    found = report(under=rig(f"gpus = {{ a100-sxm = 2 }}\n{tables}"))
    return sorted((job["command"], job["gpus"], len(job["pids"])) for job in found["jobs"])


@pytest.mark.parametrize("who", ["torchrun", "rank3", "rank7.worker1"])
def test_a_launcher_a_rank_and_a_worker_all_find_the_whole_job(who):
    found = report("-p", f"{{pid:{who}}}", under=rig("h100x8-training", at=20))
    (job,) = found["jobs"]
    assert (len(job["pids"]), job["gpus"], job["slurm_job"]) == (1 + 8 * 3, list(range(8)), "48213")
    assert [process["rank"] for process in found["processes"]] == list(range(8))


def test_spawned_children_are_one_job_and_a_sweeps_children_are_several():
    parent = 'name = "p"\ncommand = "python main.py"'
    child = 'name = "c{i}"\nparent = "p"\ngpu = "each"\ncommand = '
    spawned = """["python", "-c", "from multiprocessing.spawn import spawn_main"]"""
    assert jobs_of([parent, child + spawned]) == [("python main.py", [0, 1], 3)]
    assert jobs_of([parent, child + '"python t.py {i}"']) == [("python t.py 0", [0], 1), ("python t.py 1", [1], 1)]


def test_ranks_without_a_launcher_are_one_job_only_if_they_share_a_rendezvous():
    rank = 'name = "r{i}"\ncommand = "python t.py"\ngpu = "each"\nenv = { RANK = "{i}", MASTER_PORT = "%s" }'
    assert jobs_of([rank % "1"]) == [("python t.py", [0, 1], 2)]
    assert len(jobs_of([rank % "1{i}"])) == 2


@pytest.mark.parametrize(("used_mib", "holder_count"), [(21000, 2), (600, 0)])
def test_on_a_host_the_holders_of_much_unlisted_memory_are_found_by_the_device_file(used_mib, holder_count):
    holders = '[[process]]\nname = "w{i}"\ncopies = 2\ncommand = "python t.py"\nholds = [0]\n'
    found = report(under=rig(f"gpus = {{ a100-sxm = 1 }}\n[[metrics]]\nmemory_mib = {used_mib}\n{holders}"))
    assert len(found["processes"]) == holder_count


def test_in_a_container_the_table_has_the_local_processes_marked_as_inferred():
    found = report(under=rig("h100x8-container"))
    rows = sorted((p["gpu"], p["command"], p["rank"], p["gpu_memory_bytes"] // MIB) for p in found["processes"])
    assert rows == [(1, "VLLM::EngineCore", None, 73000)] + [
        (4 + rank, "python -u train.py --bf16", rank, 60400 + 100 * rank) for rank in range(4)
    ]
    assert {p["attribution"] for p in found["processes"]} == {"inferred"} and len(found["jobs"]) == 2


@pytest.mark.parametrize(
    ("who", "gpus"),
    [("torchrun", [4, 5, 6, 7]), ("rank2.worker0", [4, 5, 6, 7]), ("vllm", [1]), ("engine", [1]), ("bystander", [])],
)
def test_in_a_container_attaching_finds_only_that_jobs_gpus(who, gpus):
    found = report("attach", f"{{pid:{who}}}", under=rig("h100x8-container"))
    assert [gpu["index"] for gpu in found["gpus"]] == gpus == sorted(p["gpu"] for p in found["processes"])


def test_without_device_files_the_environment_still_finds_the_job():
    under = [*rig("h100x8-container"), "env", "GPUTOP_DEV_DIR=/nonexistent"]
    assert [gpu["index"] for gpu in report("-p", "{pid:rank1}", under=under)["gpus"]] == [4, 5, 6, 7]


def test_what_stays_ambiguous_is_a_candidate_without_the_drivers_figures():
    scenario = """gpus = { t4 = 2 }
    process = [{ ghost = true, gpu = "each", memory_mib = 900 }, { command = "python a.py", holds = "all" }]"""
    local = [p for p in report(under=rig(scenario))["processes"] if p["command"]]
    assert [(p["gpu"], p["attribution"], p["gpu_memory_bytes"]) for p in local] == [
        (i, "candidate", None) for i in (0, 1)
    ]


def test_a_child_that_only_monitors_does_not_hide_its_job():
    families = [  # a parent and its child, which both hold the GPU's device file, and the one that is the job
        ("python train.py", "/venv/wandb/bin/gpu_stats --portfile p", "{}", "python train.py"),
        ("python main.py", "python -m tracker.system_metrics", "{}", "python main.py"),
        ("python sweep.py", "python train.py --seed 1", "{}", None),
        ("python pool.py", "python job.py", '{ CUDA_VISIBLE_DEVICES = "3" }', None),
    ]
    scenario = 'gpus = { t4 = 4 }\n[[process]]\nghost = true\ngpu = "each"\nmemory_mib = 900\n'
    for gpu, (parent, child, environment, _) in enumerate(families):
        scenario += f'[[process]]\nname = "p{gpu}"\ncommand = "{parent}"\nholds = [{gpu}]\n'
        scenario += f'[[process]]\nparent = "p{gpu}"\ncommand = "{child}"\nholds = [{gpu}]\nenv = {environment}\n'
    processes = report(under=rig(scenario))["processes"]
    inferred = {p["gpu"]: (p["command"], p["gpu_memory_bytes"]) for p in processes if p["attribution"] == "inferred"}
    assert inferred == {gpu: (job, 900 * MIB) for gpu, (*_, job) in enumerate(families) if job}


@pytest.mark.parametrize(
    "text",
    [
        "4:memory:/docker/{node}/kubepods/burstable/pod12/{pod}\n0::/docker/{node}/system.slice/containerd.service",
        "1:name=systemd:/docker/{node}\n0::/docker/{node}/{pod}",
        "0::/system.slice/docker-{node}.scope/kubelet.slice/cri-containerd-{pod}.scope",
    ],
)
def test_of_nested_containers_the_innermost_is_named(text, tmp_path):
    assert parse_cgroups(text.format(node="a" * 64, pod="b" * 64), tmp_path).container == "b" * 12


def test_a_host_pid_that_matches_an_unrelated_local_process_is_not_believed(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setenv("GPUTOP_DEV_DIR", str(tmp_path))
    gpus, listed = [Gpu(Device(0, minor=0))], [Placement(os.getppid(), 0, 5 * MIB)]
    assert [p.command for p in ProcessReader(own_namespace=True).read(gpus, listed).processes] == [None]
    assert ProcessReader(own_namespace=False).read(gpus, listed).processes[0].command


def test_no_secret_or_control_character_reaches_any_output():
    outputs = [run(*flags, under=rig("crowded")).stdout for flags in (["--json", "--export", "s.gz"], ["-1"])]
    outputs += [gzip.decompress(Path("s.gz").read_bytes()).decode(), run("replay", "s.gz").stdout]
    for output in outputs:
        assert "serve.py --api-key=***" in output and "[/bold] [red]x[/]" in output
        assert not any(secret in output for secret in RIG_SECRETS)
        assert output.replace("\n", "").isprintable() and r"\u001b" not in output


def test_a_reused_pid_is_not_signalled():
    with subprocess.Popen(["sleep", "60"]) as sleeper:
        started_s = round(psutil.Process(sleeper.pid).create_time(), 2)
        with pytest.raises(GputopError, match="has ended"):
            send_signal(Process(sleeper.pid, "j", started_s=started_s - 5), signal.SIGKILL)
        send_signal(Process(sleeper.pid, "j", started_s=started_s), signal.SIGTERM)
    assert sleeper.returncode == -signal.SIGTERM


def test_control_groups_give_the_container_the_slurm_job_and_the_tightest_quota(tmp_path):
    (tmp_path / "slurm/job_77").mkdir(parents=True)
    (tmp_path / "slurm/cpu.max").write_text("250000 100000\n")
    (tmp_path / "slurm/job_77/cpu.max").write_text("max 100000\n")
    (tmp_path / "slurm/cpu.stat").write_text("usage_usec 9\nnr_periods 40\nnr_throttled 30\nthrottled_usec 7\n")
    limited = parse_cgroups("0::/slurm/job_77/step_0", tmp_path)
    assert (limited[:3], limited.read_quota_periods()) == ((None, "77", 2.5), (40, 30))
    assert parse_cgroups(f"3:cpu,cpuacct:/system.slice/docker-{'ab' * 32}.scope", tmp_path)[:3] == (
        "ab" * 6,
        None,
        None,
    )


def test_a_process_that_saves_and_compiles_shows_both():
    script = """
import subprocess, sys
compiler = subprocess.Popen(["ptxas", "-c", "import sys; sys.stdin.read()"], executable=sys.executable, stdin=-1)
print(flush=True)
for _ in sys.stdin:
    open("checkpoint", "wb").write(bytes(50 * 2**20))
    print(flush=True)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as job:
        reader, on_gpu = ProcessReader(own_namespace=False), [Placement(job.pid, 0)]
        job.stdout.readline()
        assert reader.read([], on_gpu).usage[0].write_mibs is None
        job.stdin.write(b"\n")
        job.stdout.readline()
        usage = next(usage for usage in reader.read([], on_gpu).usage if usage.pid == job.pid)
    assert usage.write_mibs > 0.5 and usage.workers == 0 and usage.compiler_cpu_pct is not None


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("2,0", [2, 0]),
        ("1,-1,0", [1]),
        ("GPU-c,GPU-a1", [2, 0]),
        ("MIG-x", [1]),
        ("GPU-", []),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(value, expected):
    gpus = [Gpu(Device(i, f"GPU-{letter}1", "A")) for i, letter in enumerate("abc")]
    gpus[1] = gpus[1]._replace(mig=(MigInstance(1, uuid="MIG-x"),))
    assert visible_gpus(gpus, value, None) == expected


def test_indices_on_mixed_gpus_mean_nothing_unless_the_order_is_set():
    gpus = [Gpu(Device(0, name="slow")), Gpu(Device(1, name="fast"))]
    assert (visible_gpus(gpus, "0", None), visible_gpus(gpus, "0", "PCI_BUS_ID")) == (None, [0])


def test_another_users_slurm_job_is_read_from_its_steps_title_where_the_cgroup_has_no_id():
    process = SimpleNamespace(cgroups=SimpleNamespace(slurm_job=None), environment={})
    ancestors = [
        SimpleNamespace(name="bash", argv=["bash", "[7.0]"]),
        SimpleNamespace(name="slurmstepd", argv=["slurmstepd:", "[4242.batch]"]),
    ]
    assert (slurm_job_of(process, ancestors), slurm_job_of(process, ancestors[:1])) == ("4242", None)
