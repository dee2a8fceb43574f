import csv
import gzip
import inspect
import io
import json
import os
import stat
from pathlib import Path

import pytest

from gputop import commandline
from gputop.cli.main import main
from gputop.collectors.files import open_recording
from gputop.commands.export.csv_table import CsvWriter, text_cell
from gputop.recording import anonymize
from gputop.recording.snapshot.export import Export
from gputop.render.json_report.host import report
from gputop.samples import Event, MigInstance, Origin
from scripts.make_demos import FP32, STARVED
from scripts.simulate import H100, simulate
from tests.support import ROOT, fold

FILE, DEMO = "run.jsonl.gz", str(ROOT / "snapshots/starved.jsonl.gz")


def record(samples, origin=None):
    export = Export(Path(FILE), origin or Origin(simulated=True))
    for sample in samples:
        export.add(sample)
    export.close()


def rows(capsys, *arguments):
    assert main(["export", *arguments]) == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_each_gpu_has_a_row_in_each_sample_and_unknown_is_empty(capsys):
    samples = list(simulate(H100, 2, [STARVED], 20))
    busy, idle = (last := samples[-1]).gpus
    samples[-1] = last._replace(
        time_s=1_800_000_000.25,
        host=last.host._replace(utc_offset_s=3600),
        gpus=(busy, idle._replace(reading=None, status="lost")),
        events=(Event("xid", 1, 79),),
    )
    record(samples)
    *earlier, first, second = rows(capsys, FILE)
    assert len(earlier) == 40 and first["timestamp"] == "2027-01-15T09:00:00.250+01:00"
    assert (first["memory.used [MiB]"], float(first["power.draw [W]"])) == ("27400", busy.reading.power_w)
    assert (first["users"], first["simulated"]) == ("vision", "true")
    assert first["commands"] == "python train.py --batch-size 256 --workers 2 …"
    assert rows(capsys, FILE, "--full-commands")[-2]["commands"] == STARVED.command
    assert (second["index"], second["status"], second["events"], first["events"]) == ("1", "lost", "xid 79", "")
    assert {second[name] for name in ("utilization.gpu [%]", "power.limit [W]", "commands")} == {""}
    assert {row["index"] for row in rows(capsys, FILE, "-o", "1")} == {"1"}
    assert {row["pids"] for row in rows(capsys, FILE, "-p", first["pids"], "--duration", "5")} == {first["pids"]}
    assert main(["export", FILE, "-p", "99"]) == 2


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz"])
def test_the_csv_reads_back_with_the_same_readings(name):
    record(simulate(H100, 2, [FP32], 30))
    assert main(["export", FILE, "--output", name]) == 0
    again = open_recording(Path(name))
    for old, new in zip(open_recording(Path(FILE)).samples(), again.samples(), strict=True):
        assert new.time_s == pytest.approx(old.time_s, abs=1e-3)
        for was, now in zip(old.gpus, new.gpus, strict=True):
            assert (now.device.uuid, now.health.power_limit_w) == (was.device.uuid, was.health.power_limit_w)
            for field in ("mean_util_pct", "memory_used_bytes", "power_w", "throttle_mask", "tensor_pct"):
                assert getattr(now.reading, field) == pytest.approx(getattr(was.reading, field))
    assert again.origin.simulated and stat.S_IMODE(os.stat(name).st_mode) == 0o600


def test_an_assumed_clock_is_not_written_as_a_real_one(capsys):
    Path("log.csv").write_text("utilization.gpu [%]\n97 %\n0 %\n")
    row = rows(capsys, "log.csv", "--interval", "5")[1]
    assert "timestamp" not in row and (row["elapsed [s]"], row["clock_assumed"]) == ("5", "true")
    assert (row["utilization.gpu [%]"], row["power.draw [W]"]) == ("0", "")


@pytest.mark.parametrize(
    "text",
    ["=1+1", "+1", "-2+3", "@SUM(A1)", "  =1", "\t=1", "\r=1", "a;=1", 'a;"=1', "a; @b;-1", "a\t=1", 'a",=1', "a\n=1"],
)
def test_no_text_becomes_a_formula_whatever_the_spreadsheet_splits_on(text):
    sample, file = list(simulate(H100, 1, [STARVED], 10))[-1], io.StringIO()
    CsvWriter(file, Origin()).add(
        sample._replace(
            host=sample.host._replace(name=text, driver=text),
            gpus=tuple(g._replace(device=g.device._replace(name=text, uuid=text, bus_id=text)) for g in sample.gpus),
            processes=tuple(each._replace(job=text, user=text, command=text) for each in sample.processes),
            events=(Event(text),),
        )
    )
    for delimiter in ",;\t":
        _, row = csv.reader(io.StringIO(file.getvalue()), delimiter=delimiter)
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in row)
    assert text_cell("python -u a.py --lr=-1; echo 1") == "python -u a.py --lr=-1; echo 1"


def test_nothing_is_replaced_unasked_or_left_half_written(capsys, monkeypatch):
    record(simulate(H100, 1, [], 5))
    Path("out.csv").write_text("mine")
    assert main(["export", FILE, "--output", "out.csv"]) == 2 and "--force" in capsys.readouterr().err
    assert main(["export", FILE, "--output", FILE, "--force"]) == 2 and "being read" in capsys.readouterr().err
    assert main(["export", FILE, "--output", "/dev/full"]) == 2 and "No space" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setattr(CsvWriter, "add", lambda *_: os.close(-1))
        assert main(["export", FILE, "--output", "out.csv", "--force"]) == 2
    assert Path("out.csv").read_text() == "mine" and sorted(os.listdir()) == ["config", "out.csv", FILE]
    assert main(["export", FILE, "--output", "out.csv", "--force", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["samples"] == 6 and Path("out.csv").read_text().count("\n") == 7


def test_anonymized_output_has_none_of_the_names(capsys):
    def named(sample):
        (gpu,) = sample.gpus
        texts = dict.fromkeys(("job", "user", "container", "slurm_job", "git_commit"), "SECRET")
        device = gpu.device._replace(uuid="SECRET", bus_id="SECRET")
        return sample._replace(
            host=sample.host._replace(name="SECRET", slurm_job="SECRET"),
            gpus=(gpu._replace(device=device, mig=(MigInstance(1, uuid="SECRET"),)),),
            processes=tuple(each._replace(**texts) for each in sample.processes),
        )

    work = STARVED._replace(command="/SECRET/python SECRET_train.py SECRET.batch_size=8 --data SECRET")
    record(map(named, simulate(H100, 1, [work], 20)), Origin(about="SECRET"))
    for name in ("out.csv.gz", "out.jsonl.gz"):
        assert main(["export", FILE, "--anonymize", "--output", name]) == 0
        text = gzip.decompress(Path(name).read_bytes())
        assert b"SECRET" not in text and b"H100" in text and b"job-1" in text
    assert main(["verify", "out.jsonl.gz"]) == 0


def test_a_field_that_is_not_listed_is_dropped(monkeypatch):
    sample = next(iter(simulate(H100, 1, [], 1)))
    reading = sample.gpus[0].reading
    assert anonymize.Anonymizer().anonymous(sample).gpus[0].reading == reading and reading.power_w
    monkeypatch.setitem(anonymize.KEPT, type(reading), anonymize.KEPT[type(reading)] - {"power_w"})
    assert anonymize.Anonymizer().anonymous(sample).gpus[0].reading == reading._replace(power_w=None)


def test_an_anonymized_snapshot_gets_the_same_advice():
    def advice(path):
        recording = open_recording(Path(path))
        found = report(fold(recording.samples(), recording.origin))["advice"]
        return [item | dict.fromkeys(("host", "job", "gpu_uuids")) for item in found]

    assert main(["export", DEMO, "--anonymize", "--output", FILE]) == 0
    assert advice(FILE) == advice(DEMO) and advice(DEMO)[0]["suggest"]["workers"] > 2


@pytest.mark.parametrize(
    "command",
    [
        "python finetune.py --per_device_train_batch_size=4 --gradient_accumulation_steps 8 --bf16 --num-workers 0",
        "./solver --dtype float32",
        "python eval.py --bs 1 --amp",
        "python -m ipykernel_launcher",
        "uvicorn app:app",
        "vllm serve some/model",
        "python -m sglang.launch_server",
        "text-generation-launcher",
        "tritonserver",
        "/usr/bin/ollama runner",
        "llama-server -m a.gguf",
    ],
)
def test_the_rules_read_the_same_from_a_commands_stand_in(command):
    def is_reader(name, value):
        return name[0] != "_" and inspect.isfunction(value) and value.__module__ == commandline.__name__

    stand_in = anonymize.Anonymizer().command(command)
    readers = {name: read for name, read in vars(commandline).items() if is_reader(name, read)}
    del readers["without_batch"]
    assert {name: read(stand_in) for name, read in readers.items()} == {n: read(command) for n, read in readers.items()}
    assert set(commandline._SERVER_WORDS) == set(commandline._SERVERS)


def test_runs_that_differ_only_in_batch_size_are_still_one_program():
    commands = ["python a.py --batch-size 8", "python a.py --batch-size 16", "python b.py --batch-size 8"]
    small, large, other = map(commandline.without_batch, map(anonymize.Anonymizer().command, commands))
    assert small == large != other
