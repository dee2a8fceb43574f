"""One host's link, on a scripted connection and clock."""

import os
import shutil
import subprocess
import time
from itertools import pairwise
from types import SimpleNamespace

import pytest

from gputop.collectors.ssh.clock import ClockSkew
from gputop.collectors.ssh.feed import remote_argv, remote_script
from gputop.collectors.ssh.link import Link
from gputop.collectors.ssh.route import ssh_route
from gputop.collectors.ssh.smi import SmiReader
from gputop.recording.snapshot.codec import Encoder, header_line, line_of
from gputop.samples import Device, Event, Gpu, Host, Origin, Process, Reading, Sample, Usage
from tests.fake_smi import NVIDIA_SMI
from tests.support import fold

NOW_S, SKEW_S = 1_800_000_000, -7200
HEADER = header_line(Origin())
HELLO = b"Welcome\n#gputop hello \n#gputop try gputop\n"


class Wire:
    """Stands for the children, and for the one child."""

    def __init__(self):
        self.link = Link("n1", [ssh_route("n1", None, "")], lambda sample, _: sample, 1, NOW_S)
        self.process, self.errors, self.sent = SimpleNamespace(returncode=255), b"", b""
        self.connect(0)

    def connect(self, at_s):
        self.encoder = Encoder(HEADER)
        self.link.connect(self, NOW_S + at_s)

    def start(self, *_):
        return self

    def end(self, _):
        pass

    def read(self):
        return self.data

    def send(self, text):
        self.sent += text

    def at(self, at_s, data=b""):
        self.data = data
        self.link.poll(self, NOW_S + at_s)
        return self.link.last.host

    def line(self, at_s, **parts):
        gpu = Gpu(Device(0), Reading(90, power_w=300, energy_j=300))
        process = Process(7, "7", started_s=NOW_S + SKEW_S - 60)
        return self.encoder.encode(Sample(NOW_S + SKEW_S + at_s, Host("vm"), (gpu,), (process,), (Usage(7),), **parts))


@pytest.fixture
def wire():
    wire = Wire()
    wire.at(0, HELLO + HEADER + wire.line(0))
    return wire


def test_a_host_has_the_users_name_for_it_and_this_machines_clock(wire):
    sample = wire.link.last
    assert (sample.host.name, sample.time_s, sample.processes[0].started_s) == ("n1", NOW_S + 0.001, NOW_S - 60)


def test_a_burst_after_a_thaw_keeps_the_energy_the_events_and_the_order(wire):
    assert [wire.at(t).status for t in range(1, 10)] == ["ok"] * 3 + ["stale"] * 6
    late = [wire.line(t, events=(Event("xid", 0, 79),) * (t == 2)) for t in range(1, 11)]
    assert wire.at(10, b"".join(late)).status == "ok"
    times, session = [sample.time_s for sample in wire.link.new_samples], fold(wire.link.new_samples)
    assert all(a < b for a, b in pairwise(times)) and times[-1] == pytest.approx(NOW_S + 10, abs=0.02)
    assert (session.tracks[0].energy_j, len(session.events)) == (3000, 1)


@pytest.mark.parametrize("jump_s", [0, 3600, -3600])
def test_neither_a_slow_network_nor_a_clock_that_is_set_bends_the_steps(jump_s):
    skew, delays = ClockSkew(), [0, 0.6, 0.1, 0.4, 0]
    times = [skew.local_time_s(500 + t + jump_s * (t >= 10), t + delays[t % 5]) for t in range(20)]
    assert times == pytest.approx(list(range(20)), abs=0.01)


def test_a_clock_that_was_set_back_during_a_silence_is_caught_up_with():
    skew = ClockSkew()
    assert [skew.local_time_s(t - 8 * (t > 0), t) for t in (0, *range(10, 20))][-1] == 19


def test_a_silent_host_is_lost_and_tried_again_ever_less_often(wire):
    assert wire.at(22)[7:9] == ("lost", "It has stopped answering.") and wire.link.last.gpus[0].reading is None
    waits, at_s = [], 22
    for _ in range(7):
        waits.append(wait_s := wire.link.reconnect_s - NOW_S - at_s)
        wire.connect(at_s := at_s + wait_s)
        wire.errors = b"ssh: connect to host n1 port 22: No route to host\r\n"
        assert wire.at(at_s, None).reason == "ssh: connect to host n1 port 22: No route to host."
    assert waits == pytest.approx([1, 2, 4, 8, 15, 15, 15], rel=0.26)


def test_a_host_that_refused_the_key_is_left_alone_and_its_words_stay_text():
    wire = Wire()
    wire.errors = b"ml@n1: Permission denied (publickey\x1b[2J) token=hunter2hunter2.\r\n"
    reason = wire.at(1, None).reason
    assert "ssh-copy-id" in reason and reason.isprintable() and "hunter2" not in reason
    assert wire.link.reconnect_s > NOW_S + 400


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (line_of({"t": NOW_S, "devices": [{"index": 9999}]}), "index cannot be 9999"),
        (line_of({"t": NOW_S, "load": [1]}).replace(b"[1]", b"[2]"), "checksum"),
        (b'{"t":' + b"[" * 50_000 + b"\n", "nested too deeply"),
        (b"x" * (8 * 2**20 + 1), "over 8 MiB"),
        (b"#gputop try gputop\n" + header_line(Origin(fleet=True)), "gputop.fleet/1"),
        (b"#gputop exit 137\n", "gputop has ended there, with status 137"),
    ],
    ids=range(6),
)
def test_a_stream_that_goes_wrong_loses_that_host_alone(wire, data, cause):
    host = wire.at(1, data)
    assert host.status == "lost" and cause in host.reason


def test_noise_between_the_lines_is_passed_over(wire):
    line = wire.line(1)
    wire.at(0.5, b"You have mail\n[1] Done" + line[:9])
    assert wire.at(1, line[9:]).status == "ok" and wire.link.last.time_s == NOW_S + 1


def test_someone_elses_gputop_that_draws_a_screen_is_ended():
    wire = Wire()
    wire.at(0, HELLO + b"\x1b[2Jrender busy: 3%")
    assert wire.sent == b"" and wire.at(6).status == "connecting" and wire.sent == b"\n"


def test_a_gpu_that_leaves_nvidia_smis_listing_is_lost():
    reader, header = SmiReader(), "index, utilization.gpu [%]"
    for line in header, "0, 5 %", "1, 6 %", "2, 7 %":
        reader.add_row(line, 0)
    reader.finish_sample(0)
    lines = header, "0, 8 %", "1, [GPU is lost]", "Unable to determine the device handle for GPU2", "0, 9 %"
    (sample,) = filter(None, (reader.add_row(line, 1) for line in lines))
    assert [gpu.status for gpu in sample.gpus] == ["ok", "lost", "lost"] and sample.gpus[0].reading.util_pct == 8


def test_a_gpu_that_nvidia_smi_says_requires_a_reset_is_a_critical_fault():
    reader = SmiReader()
    for line in "index, utilization.gpu [%], temperature.gpu", "0, 5 %, 40", "1, [N/A], [GPU requires reset]":
        reader.add_row(line, 0)
    advice = fold([reader.finish_sample(0)]).findings.current[0].advice
    assert (advice.severity, advice.title) == ("critical", "GPU 1 needs a reset")


@pytest.mark.skipif(not (shutil.which("pgrep") and shutil.which("taskset")), reason="needs procps and util-linux")
def test_the_end_of_a_connection_ends_every_process_there_at_once(tmp_path):
    """On one core, the script wakes as soon as the first of them has ended."""
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    argv = ["taskset", "-c", str(min(os.sched_getaffinity(0))), *remote_argv(9)]
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "HOME": str(tmp_path)}
    text = remote_script("", 9).replace(b"folders=$PATH:", b"folders=")  # past any gputop that is installed here
    with subprocess.Popen(argv, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as shell:
        shell.stdin.write(text)
        rows = (line for line in shell.stdout if b"GPU-1" in line)
        next(rows), next(rows)  # the second is the loop's
        shell.stdin.close()
        began_s = time.monotonic()
        shell.stdout.read()  # which ends with the last that holds it
        assert time.monotonic() - began_s < 4
