"""Runs of Weights & Biases: their own files, their events and their CSV exports."""

import json
import struct
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest

import gputop
from gputop.collectors.files import open_recording
from gputop.errors import GputopError
from tests.collectors.logs.reading import opened, read
from tests.support import MIB

START_S = 1_750_000_000
GIB = 1024 * MIB


def event(number):
    metrics = {"gpu": 50 + number, "memory": 9, "memoryAllocated": 25, "powerWatts": 150, "powerPercent": 50}
    return {f"system.gpu.1.{key}": value for key, value in metrics.items()} | {"_timestamp": START_S + 30 * number}


EVENTS = [event(0), {"system.cpu": 12, "_timestamp": START_S + 1}, event(1), event(2)]
KEYS = [*event(0), "system.cpu"]


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"{json.dumps(one)}\n" for one in EVENTS),
        json.dumps([{key: one.get(key) for key in KEYS} for one in EVENTS], indent=2).replace("system.", "system\\/"),
        "".join(
            ",".join(map(str, row)) + "\n" for row in [KEYS, *([one.get(key, "") for key in KEYS] for one in EVENTS)]
        ),
    ],
    ids=["lines", "array", "csv"],
)
def test_events_give_the_same_readings_in_any_form(text):
    samples, notes = read(text, gpu_name="Some GPU", gpu_memory_bytes=16 * GIB)
    assert [(sample.time_s - START_S, sample.gpus[0].reading.util_pct) for sample in samples] == [
        (0, 50),
        (30, 51),
        (60, 52),
    ]
    (gpu,) = samples[0].gpus
    assert (gpu.device.index, gpu.reading.memory_bus_pct, gpu.reading.memory_used_bytes) == (1, 9, 4 * GIB)
    assert (gpu.reading.power_w, gpu.health.power_limit_w) == (150, 300)
    assert len(notes) == 1 and "nominal size" in notes[0]


def test_memory_in_percent_needs_a_total_and_with_bytes_gives_one():
    (sample,), notes = read(json.dumps(event(0)))
    assert sample.gpus[0].reading.memory_used_bytes is None and "only as a percentage" in notes[-1]
    (sample,), _ = read(json.dumps(event(0) | {"system.gpu.1.memoryAllocatedBytes": 6 * GIB}))
    assert sample.gpus[0].device.memory_total_bytes == 24 * GIB


@pytest.mark.parametrize(("sm_active", "expected"), [(62.5, (62.5, 0.5)), (0.625, (None, None))])
def test_counters_that_may_be_fractions_are_unknown(sm_active, expected):
    (sample,), _ = read(json.dumps({"system.gpu.0.smActive": sm_active, "system.gpu.0.pipeTensorActive": 0.5}))
    assert (sample.gpus[0].reading.sm_active_pct, sample.gpus[0].reading.tensor_pct) == expected


def test_a_charts_export_has_a_host_for_each_run():
    text = (
        '"Relative Time (Process)","a - 1 - system/gpu.0.gpu","a - 1 - system/gpu.0.gpu__MAX","b - system/gpu.0.gpu"\n'
        '"15.2","80","99",""\n"16","","","20"\n"30.2","82.5","99","22"'
    )
    found = [(sample.host.name, sample.time_s, sample.gpus[0].reading.util_pct) for sample in read(text)[0]]
    assert found == [("a - 1", 15.2, 80), ("b", 16, 20), ("a - 1", 30.2, 82.5), ("b", 30.2, 22)]
    assert len(read(text, host="b")[0]) == 2


def test_an_export_that_a_spreadsheet_saved():
    text = "_timestamp;system.gpu.0.powerWatts;system.gpu.0.memoryAllocatedBytes\n"
    text += "s;W;B\n1 750 000 000,5;99,5;1.073.741.824\n"
    (sample,), _ = read(text)
    reading = sample.gpus[0].reading
    assert (sample.time_s - START_S, reading.power_w, reading.memory_used_bytes) == (0.5, 99.5, GIB)


class Decoded(SimpleNamespace):
    """A record that is stored as JSON, so that these tests need no wandb package."""

    @classmethod
    def FromString(cls, data):
        return json.loads(data, object_hook=lambda fields: cls(**fields))

    def WhichOneof(self, group):
        return next(iter(vars(self)))


@pytest.fixture(params=["stand-in", "wandb"])
def encode(request, monkeypatch):
    """A function that gives the bytes of a record, for the real package where it is installed."""
    if request.param == "stand-in":
        monkeypatch.setitem(sys.modules, "wandb.proto.wandb_internal_pb2", SimpleNamespace(Record=Decoded))
        return lambda record: json.dumps(record).encode()
    messages = pytest.importorskip("wandb.proto.wandb_internal_pb2")
    return lambda record: messages.Record(**record).SerializeToString()


def leveldb_log(records):
    """The records in blocks of 32 KiB, as https://github.com/google/leveldb/blob/main/doc/log_format.md has it."""
    log = b":W&B\xe1\xbe\0"
    for rest in records:
        is_first = True
        while rest:
            if -len(log) % 32768 < 7:
                log += b"\0" * (-len(log) % 32768)
            room = 32768 - len(log) % 32768 - 7
            piece, rest = rest[:room], rest[room:]
            part = {(True, False): 1, (True, True): 2, (False, True): 3, (False, False): 4}[is_first, bool(rest)]
            log += struct.pack("<IHB", zlib.crc32(bytes([part]) + piece), len(piece), part) + piece
            is_first = False
    return log


def items(values):
    return [{"key": key, "nested_key": [], "value_json": json.dumps(value)} for key, value in values.items()]


def run_records(**config):
    """A run on the second of two GPUs, which takes 30 steps between two readings that are 15 s apart."""
    gpus = [{"name": "NVIDIA L4", "memory_total": 23034 * MIB}] * 2
    yield {"run": {"config": {"update": items({"per_device_train_batch_size": 4, "notes": "x" * 70_000})}}}
    yield {"environment": {"program": "-m train", "args": ["--token", "hunter2hunter2"], "gpu_nvidia": gpus}}
    yield {"config": {"update": items({"bf16": True, "hub_token": "swordfish", **config})}}
    for number in range(20):
        time_s = START_S + 15 * number
        yield {"history": {"item": items({"_step": number, "train/global_step": 30 * number, "_timestamp": time_s})}}
        metrics = {"gpu.0.gpu": 10, "gpu.1.gpu": 90, "gpu.process.1.gpu": 90, "gpu.1.memoryAllocated": 50}
        yield {"stats": {"timestamp": {"seconds": time_s + 1, "nanos": 0}, "item": items_of_stats(metrics)}}


def items_of_stats(metrics):
    return [{"key": key, "value_json": str(value)} for key, value in metrics.items()]


def write_run(content):
    folder = Path("wandb/offline-run-20250615_150640-abc")
    (folder / "files").mkdir(parents=True, exist_ok=True)
    (folder / "run-abc.wandb").write_bytes(content)
    return folder


def test_a_runs_folder_gives_its_gpu_its_settings_and_its_step_rate(encode):
    recording = open_recording(write_run(leveldb_log(map(encode, run_records()))))
    samples = list(recording.samples())
    last = samples[-1]
    assert (len(samples), [gpu.reading.util_pct for gpu in last.gpus]) == (20, [10, 90])
    assert (last.gpus[1].device.name, last.gpus[1].reading.memory_used_bytes) == ("NVIDIA L4", 11517 * MIB)
    assert [placed.gpu for placed in last.placements] == [1] and "all the GPUs of the node" in recording.notes[0]
    assert (last.settings[0].value("batch_size"), last.settings[0].value("precision")) == (4, "bf16")
    assert (last.progress[0].step, last.progress[0].steps_per_s) == (570, 2)
    assert "hunter2" not in str(last) and "swordfish" not in str(last)
    assert gputop.open_snapshot("wandb").report()["log_format"] == "wandb-run"


def test_a_run_with_a_rank_for_each_gpu_is_on_all_of_them(encode):
    samples, notes = read(leveldb_log(map(encode, run_records(world_size=2))))
    assert [placed.gpu for placed in samples[-1].placements] == [0, 1] and not notes


def test_an_older_run_has_its_gpus_and_its_command_in_a_file_beside_it(encode):
    folder = write_run(leveldb_log(encode(record) for record in run_records() if "environment" not in record))
    metadata = {"program": "fit.py", "args": ["--workers", "3"], "gpu_devices": [{"name": "Tesla T4"}] * 2}
    (folder / "files/wandb-metadata.json").write_text(json.dumps(metadata))
    sample = next(open_recording(folder).samples())
    assert (sample.gpus[1].device.name, sample.settings[0].value("workers")) == ("Tesla T4", 3)


def test_a_run_that_is_still_writing_is_whole_and_damage_is_said(encode):
    content = leveldb_log(map(encode, run_records(world_size=2)))
    samples, notes = read(content[:-5])
    assert (len(samples), notes) == (19, [])
    samples, notes = read(content[:40_000] + b"!" + content[40_001:])
    assert len(samples) == 20 and "damaged" in notes[0]


def test_without_the_package_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb.proto.wandb_internal_pb2", None)
    with pytest.raises(GputopError, match="pip install wandb"):
        opened(leveldb_log([]))


def test_a_folder_of_several_runs_is_refused_with_one_to_give():
    for name in ("run-1-a", "run-2-b"):
        Path(name).mkdir()
        Path(name, "run.wandb").touch()
    with pytest.raises(GputopError, match=r"2 W&B runs\. Give one, such as run-2-b"):
        open_recording(Path())
