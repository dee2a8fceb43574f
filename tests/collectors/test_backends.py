"""A second maker's backend beside NVIDIA's on the stand-in driver."""

import json
import subprocess
import sys

import pytest

from tests.support import rig

# Runs gputop with a backend of two GPUs, each of which does what its word in the first argument says.
SCRIPT = """
import os, sys, time
from gputop.cli.main import main
from gputop.collectors.gpus import makers, poller
from gputop.collectors.gpus.backend import Backend, GpuReader, PollResult
from gputop.errors import SourceError
from gputop.samples import Gpu, Placement, Reading

behaviours = sys.argv[1].split()

class AcmeReader(GpuReader):
    def __init__(self, position, last_known):
        super().__init__(last_known)
        self.position = position

    def poll(self, request):
        device = self.last_known.device._replace(name=f"Acme {self.position}")
        self.last_known = Gpu(device)
        if behaviours[self.position] == "hangs":
            time.sleep(9999)
        if behaviours[self.position] == "lost":
            return PollResult(Gpu(device, status="lost"))
        placements = [Placement(os.getpid(), self.index, 2**20)] if request.with_processes else None
        return PollResult(Gpu(device, Reading(util_pct=42)), placements)

class AcmeBackend(Backend):
    maker = "Acme"

    def __init__(self):
        if behaviours == ["never-starts"]:
            time.sleep(9999)
        if behaviours[0] in ("no-driver", "driver-error"):
            raise SourceError(behaviours[0], "Acme's driver did not start.")
        self.gpu_count = 2

    def make_reader(self, position, last_known):
        return AcmeReader(position, last_known)

    def restart(self):
        if "restart-hangs" in behaviours:
            time.sleep(9999)
        behaviours[:], self.gpu_count = ["works"] * 3, 3

makers.BACKENDS.insert(0 if "listed-first" in behaviours else 1, AcmeBackend)
if behaviours == ["never-starts"]:
    makers.START_TIMEOUT_S = 3
sys.exit(main(["--json", *sys.argv[2:]]))
"""
H100 = "NVIDIA H100 80GB HBM3"


def report(behaviours, *flags, scenario="h100-fp32-oversized"):
    command = [*rig(scenario, at=20), sys.executable, "-c", SCRIPT, behaviours, *flags]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, timeout=120).stdout)


def gpus_of(report):
    return [(gpu["index"], gpu["name"], gpu["status"], gpu["now"]["util_pct"]) for gpu in report["gpus"]]


def gpus_of_command(report, word):
    return sorted(process["gpu"] for process in report["processes"] if word in process["command"])


def test_gpus_of_two_makers_are_numbered_in_the_order_of_the_list():
    mixed = report("works works")
    assert gpus_of(mixed) == [(0, H100, "ok", 100), (1, "Acme 0", "ok", 42), (2, "Acme 1", "ok", 42)]
    assert (gpus_of_command(mixed, "train.py"), gpus_of_command(mixed, " -c ")) == ([0], [1, 2])


def test_nvidias_gpus_and_processes_take_the_hosts_numbers_when_another_maker_comes_first():
    mixed = report("works works listed-first")
    assert gpus_of(mixed)[2] == (2, H100, "ok", 100) and gpus_of_command(mixed, "train.py") == [2]
    assert mixed["hosts"][0]["cuda"]


def test_a_read_that_hangs_holds_up_no_other_gpu_of_either_maker_nor_the_exit():
    mixed = report("hangs works", "--duration", "4")
    assert gpus_of(mixed) == [(0, H100, "ok", 100), (1, "Acme 0", "stale", None), (2, "Acme 1", "ok", 42)]
    assert [gpu["summary"]["samples"] > 1 for gpu in mixed["gpus"]] == [True, False, True]


def test_a_backend_whose_gpus_are_all_lost_is_restarted_and_may_bring_a_new_gpu():
    mixed = report("lost lost", "--duration", "3")
    assert gpus_of(mixed) == [(0, H100, "ok", 100), *[(n + 1, f"Acme {n}", "ok", 42) for n in range(3)]]


def test_a_restart_that_hangs_holds_up_no_other_maker():
    mixed = report("lost lost restart-hangs", "--duration", "3")
    assert [gpu["status"] for gpu in mixed["gpus"]] == ["ok", "lost", "lost"]
    assert mixed["gpus"][0]["summary"]["samples"] > 1


@pytest.mark.parametrize(
    ("behaviour", "notes"),
    [
        ("no-driver", []),
        ("driver-error", ["Acme's driver did not start."]),
        ("never-starts", ["The Acme driver gave no answer in 3 s. See `dmesg`."]),
    ],
)
def test_a_driver_that_does_not_start_is_noted_unless_it_is_just_absent(behaviour, notes):
    mixed = report(behaviour)
    assert gpus_of(mixed) == [(0, H100, "ok", 100)]
    assert [note for note in mixed["notes"] if "Acme" in note] == notes


def test_another_makers_gpus_are_watched_when_nvidias_driver_is_broken():
    mixed = report("works works", scenario="driver-mismatch")
    assert gpus_of(mixed) == [(0, "Acme 0", "ok", 42), (1, "Acme 1", "ok", 42)]
    assert "version mismatch" in mixed["notes"][0]


def test_when_no_driver_starts_the_error_is_that_of_one_that_is_installed():
    assert report("no-driver listed-first", scenario="driver-mismatch")["error"]["code"] == "driver-mismatch"
