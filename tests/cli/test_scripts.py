import json
import subprocess
import sys
from pathlib import Path

import pytest

import gputop
from gputop.cli.main import main
from gputop.collectors.files import demo_path, open_recording
from gputop.collectors.live import LiveCollector
from gputop.privacy.redact import mask_command, words_of
from gputop.samples import (
    Device,
    Event,
    Gpu,
    Health,
    Host,
    HostLoad,
    MigInstance,
    Placement,
    Process,
    Reading,
    Sample,
    Usage,
)
from tests.support import GIB, MIB, RIG_SECRETS, rig, run


def gpu(index, used_mib=0, util_pct=0, name="A", status="ok", mig=(), **health):
    now = Reading(util_pct, memory_used_bytes=used_mib * MIB, memory_free_bytes=80 * GIB - used_mib * MIB)
    return Gpu(Device(index, f"GPU-{index}x", name), now if status == "ok" else None, Health(**health), status, mig)


def host(*gpus, placed=(), time_s=1000):
    processes = tuple(Process(each.pid, "job", "python x.py") for each in placed)
    return Sample(time_s, Host("here"), gpus, processes, tuple(Usage(each.pid) for each in placed), tuple(placed))


@pytest.fixture
def ask(monkeypatch, capsys):
    """Runs a command on a machine that gives these samples, and returns its status and both outputs."""

    def ask(words, first, *later):
        class Machine:
            async def sample(self, with_processes=False):
                return first

            async def samples(self, interval_s, duration_s):
                for sample in later:
                    yield sample

        async def start():
            return Machine()

        monkeypatch.setattr(LiveCollector, "start", start)
        status, (out, err) = main(words.split()), capsys.readouterr()
        return status, out.strip(), err

    return ask


MIXED_USE = host(
    gpu(0, 300),  # a desktop
    gpu(1),
    gpu(2, 70_000, 90),
    gpu(3, 9000),  # a job in another container
    gpu(4, 0, 60),
    gpu(5, ecc_uncorrected=2),
    gpu(6, 500),  # a forgotten notebook
    gpu(7),
    placed=[Placement(10, 0, 290 * MIB, kind="graphics"), Placement(11, 2), Placement(12, 6, 500 * MIB)],
)


@pytest.mark.parametrize(
    "flags, printed",
    [
        ("", "0,1,7"),
        ("2", "1,7"),
        ("-n 1 --uuid", "GPU-1x"),
        ("-o 0,2", "0"),
        ("--memory 79.9G", "1,7"),
        ("--memory 75g --share", "0,1,4,6,7"),
    ],
)
def test_pick_prints_the_gpus_that_nothing_uses(ask, flags, printed):
    assert ask(f"pick {flags}", MIXED_USE) == (0, printed, "")


def test_too_few_is_status_1_with_nothing_printed_and_a_reason_for_each(ask):
    status, out, err = ask("pick 4", MIXED_USE)
    assert (status, out) == (1, "") and "Only 3 of the 4" in err
    for reason in "GPU 2: pid 11", "GPU 3: 8.8 GiB of it is taken", "GPU 4: it is 60% busy", "GPU 5: it has memory":
        assert reason in err
    status, out, _ = ask("pick 4 --json", MIXED_USE)
    assert status == 1 and json.loads(out)["gpus"] == [] and len(json.loads(out)["passed_over"]) == 5


def test_a_gpu_whose_use_cannot_be_read_is_not_free(ask):
    assert ask("pick", host(Gpu(Device(0), Reading())))[:2] == (1, "")


@pytest.mark.parametrize("action", ["reset", "reboot", "drain-and-reset", "drain-p2p"])
def test_a_gpu_that_the_driver_wants_recovered_is_not_even_shared(ask, action):
    machine = host(gpu(0, recovery_action=action), gpu(1))
    assert ask("pick --memory 1G --share", machine) == (0, "GPU-1x", "")
    assert "GPU 0: it needs " in ask("pick 2", machine)[2]


@pytest.mark.parametrize(("code", "printed"), [(109, ""), (31, "0"), (121, "0")])
def test_a_gpu_that_comes_free_through_a_critical_xid_is_not_handed_out(ask, code, printed):
    story = [host(gpu(0, used), time_s=2 * tick) for tick, used in enumerate([9000, 9000, 0, 0, 0])]
    story[1] = story[1]._replace(events=(Event("xid", 0, code),))
    assert ask("pick --timeout 8", *story)[1] == printed


@pytest.mark.parametrize(("unified", "size", "printed"), [(True, "90G", "0"), (True, "110G", ""), (None, "1G", "")])
def test_a_gpu_without_memory_of_its_own_has_what_the_host_has_free(ask, unified, size, printed):
    gpus = (Gpu(Device(0, unified_memory=unified), Reading(0)),)
    machine = Sample(0, Host(memory_total_bytes=120 * GIB), gpus, load=HostLoad(memory_used_bytes=20 * GIB))
    assert ask(f"pick --memory {size}", machine)[1] == printed


@pytest.mark.parametrize("other", [gpu(0, 9000, name="B"), gpu(0, status="lost"), gpu(0, mig_mode=True)])
def test_uuids_are_printed_where_cuda_may_count_otherwise(ask, other):
    assert ask("pick", host(other, gpu(1)))[1] == "GPU-1x"


def test_pick_stays_within_the_visible_gpus_and_instances(ask, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,7")
    assert ask("pick", MIXED_USE)[1] == "7"
    assert "within CUDA_VISIBLE_DEVICES" in ask("pick 2", MIXED_USE)[2]
    sizes = {"a": 40, "b": 20, "c": 10}
    parts = tuple(MigInstance(ord(n), 0, f"MIG-{n}", "1g", 14, 20 * MIB, size * GIB) for n, size in sizes.items())
    split = host(gpu(0, mig=parts, mig_mode=True), placed=[Placement(5, 0, gpu_instance=ord("a"))])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-c")
    assert ask("pick", split)[1] == "MIG-c"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert ask("pick", split)[1] == "MIG-b"


def test_waiting_passes_over_the_gap_between_two_jobs(ask):
    def story(*used_mib):
        return [host(gpu(0, used), time_s=2 * tick) for tick, used in enumerate(used_mib)]

    assert ask("pick --timeout 8", *story(9000, 0, 9000, 0, 9000))[:2] == (1, "")
    assert ask("pick --wait", *story(9000, 0, 9000, 0, 0, 9000))[:2] == (0, "0")
    assert ask("pick 2 --wait", *story(9000, 0, 0))[0] == 2


def test_a_query_has_nvidia_smis_headings_units_and_words_for_unknown(ask):
    busy = gpu(0, 1129, 7, name="Card, 2")
    busy = busy._replace(reading=busy.reading._replace(power_w=33.1, throttle_mask=0x4))
    sample, fields = host(busy, gpu(1, status="lost")), "index,gpu_name,memory.used,power.draw,fan.speed"
    assert ask(f"--query-gpu={fields},clocks_throttle_reasons.sw_power_cap --format=csv", sample)[1].splitlines() == [
        "index, name, memory.used [MiB], power.draw [W], fan.speed [%], clocks_throttle_reasons.sw_power_cap",
        "0, Card? 2, 1129 MiB, 33.10 W, [N/A], Active",
        "1, A, [GPU is lost], [GPU is lost], [GPU is lost], [GPU is lost]",
    ]
    bare = "--query-gpu=utilization.gpu,count --format=csv,noheader,nounits --id=GPU-0x -l 1"
    assert ask(bare, sample, sample)[1] == "7, 2\n7, 2"


def test_only_the_compute_processes_that_the_driver_lists_are_apps(ask):
    placed = [Placement(1, 0, 5 * MIB), Placement(2, 0, attribution="inferred"), Placement(3, 0, kind="graphics")]
    out = ask("--query-compute-apps=pid,name,used_memory --format=csv", host(gpu(0), placed=placed))[1]
    assert out == "pid, process_name, used_gpu_memory [MiB]\n1, python, 5 MiB"


@pytest.mark.parametrize(
    "words, told",
    [
        ("--query-gpu=memory.usd", "memory.used"),
        ("--query-gpu=serial", "It has: timestamp"),
        ("--query-gpu=index --format=xml", "not 'xml'"),
        ("--query-gpu=index --id=9", "No GPU has"),
        ("--query-gpu=index --demo", "this machine"),
        ("--format=csv", "go with --query-gpu"),
        ("pick --memory 20", "such as 20G"),
        ("pick --share", "needs --memory"),
    ],
)
def test_a_mistake_is_named(ask, words, told):
    status, out, err = ask(words, MIXED_USE)
    assert (status, out) == (2, "") and told in err


@pytest.mark.parametrize("argv", [["python", "-c", "print('a b')", "it's", "'x'"], ["/opt/my env/python", "a.py"]])
def test_a_command_splits_into_the_words_that_it_was_made_of(argv):
    assert words_of(mask_command(argv)) == argv


def test_on_the_rig_gpustats_json_has_no_secret_and_is_read_back_as_a_gpustat_log():
    out = run("--gpustat-json", under=rig("crowded")).stdout
    first = json.loads(out)["gpus"][0]
    assert (first["memory.total"], first["enforced.power.limit"], len(first["processes"])) == (81559, 700, 32)
    assert all(process["cpu_percent"] is not None for process in first["processes"])
    assert not any(secret in out for secret in RIG_SECRETS)
    Path("log.json").write_text(out)
    log = open_recording(Path("log.json"))
    assert log.origin.log_format == "gpustat-json" and len(next(log.samples()).gpus) == 8


def test_a_reading_can_be_taken_in_an_event_loop_and_after_a_fork_and_leaks_no_thread():
    script = """
import asyncio, os, threading, gputop
async def cell():
    return gputop.read()
sample, threads = asyncio.run(cell()), threading.active_count()
print(sample.gpus[0].reading.memory_used_bytes >> 20, sample.processes[0].command.split()[1], flush=True)
assert [gputop.read() for _ in range(5)][-1].time_s >= sample.time_s and threading.active_count() == threads
if not os.fork():
    os._exit(6 + len(gputop.read().gpus))
print(os.wait()[1] >> 8)
"""
    done = subprocess.run([*rig("a100-starved"), sys.executable, "-c", script], capture_output=True, timeout=60)
    assert done.stdout.split() == [b"27400", b"train.py", b"7"], done.stderr


def test_a_snapshot_gives_the_commands_report_and_typed_advice(capsys):
    snapshot = gputop.open_snapshot(str(demo_path("starved")), usd_per_hour=2)
    assert main(["advise", "--demo", "starved", "--price", "2", "--json"]) == 0
    assert snapshot.report() == json.loads(capsys.readouterr().out) and snapshot.simulated
    advice = snapshot.advice()[0]
    assert isinstance(advice, gputop.Advice) and (advice.rule, advice.gpus) == ("input-starved", [0])
    assert isinstance(advice.effect["speedup"], gputop.Estimate) and isinstance(next(iter(snapshot)), gputop.Sample)
    with pytest.raises(gputop.GputopError, match=r"absent\.gz"):
        gputop.open_snapshot("absent.gz")
    assert all(hasattr(gputop, name) for name in gputop.__all__) and not hasattr(gputop, "Lane")
