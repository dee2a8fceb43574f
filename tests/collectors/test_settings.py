"""Reading the settings of real processes, and carrying them through snapshots."""

import gzip
import os
import subprocess
import sys
import time

import pytest

from gputop.collectors.host.procfs import read_stat
from gputop.collectors.jobs.proctree import LocalProcess
from gputop.collectors.jobs.settings import reader
from gputop.collectors.jobs.settings.job_files import JobFiles
from gputop.collectors.jobs.watched_job import WatchedJob
from gputop.recording.anonymize import Anonymizer
from gputop.samples.settings import JobSettings, Setting
from scripts.simulate import A100, Work, level, simulate
from tests.settings.jobs import QLORA, read, values
from tests.support import fold, report, run

SCRIPT = "import sys\nlogs = [open(line.strip(), 'w') for line in iter(sys.stdin.readline, '\\n')]\nprint(flush=True)\n"


@pytest.fixture
def start(tmp_path):
    """Return a function that starts a script in `tmp_path`, which holds some logs open and waits."""
    started = []

    def start_job(*arguments, logs=()):
        (tmp_path / "train.py").write_text(SCRIPT + "sys.stdin.read()")
        command = [sys.executable, "train.py", *arguments]
        started.append(subprocess.Popen(command, cwd=tmp_path, stdin=-1, stdout=-1, text=True, bufsize=1))
        for log in logs:
            (tmp_path / log).parent.mkdir(parents=True, exist_ok=True)
        started[-1].stdin.write("".join(f"{log}\n" for log in logs) + "\n")
        started[-1].stdout.readline()
        process = LocalProcess(started[-1].pid, read_stat(started[-1].pid))
        return WatchedJob("job", [process], [process], {})

    yield start_job
    for process in started:
        process.communicate()


def write_later(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (time.time() + 1,) * 2)


def settings_of(job, settings_reader=None):
    records = (settings_reader or reader.SettingsReader()).read([job], 0)
    return records[0] if records else JobSettings(job.id)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_found_from_the_jobs_own_folder(start, tmp_path, encoding):
    (tmp_path / "keys.yml").write_text(QLORA, encoding, newline="\r\n")
    assert settings_of(start("keys.yml")).get("batch_size") == ("batch_size", 1, "keys.yml:5")


def test_a_config_that_changed_after_the_job_began_counts_only_as_it_was_first_read(start, tmp_path, monkeypatch):
    (tmp_path / "c.yml").write_text("batch_size: 4")
    job, early = start("c.yml", "--workers", "2")._replace(is_opened=True), reader.SettingsReader()
    settings_of(job, early)
    write_later(tmp_path / "c.yml", "batch_size: 64")
    assert values(settings_of(job), "batch_size workers") == (None, 2)
    monkeypatch.setattr(JobFiles, "age_s", lambda _: 30)
    assert values(settings_of(job, early), "batch_size workers") == (4, 2)


def test_a_fifo_or_a_huge_file_is_not_read(start, tmp_path):
    os.mkfifo(tmp_path / "fifo.yml")
    (tmp_path / "huge.yml").write_text("batch_size: 4\n" + "#" * 2**20)
    assert [settings_of(start(name)).settings for name in ("fifo.yml", "huge.yml")] == [(), ()]


@pytest.mark.parametrize(("saved_overrides", "workers"), [("- lr=1\n", 3), ("- lr=2\n", None)])
def test_hydras_saved_config_is_found_beside_the_log_if_it_is_this_runs(start, tmp_path, saved_overrides, workers):
    job = start("lr=1", logs=["outputs/1/train.log"])
    write_later(tmp_path / "outputs/1/.hydra/config.yaml", "data:\n  num_workers: 3\n")
    write_later(tmp_path / "outputs/1/.hydra/overrides.yaml", saved_overrides)
    assert settings_of(job).value("workers") == workers


def test_lightnings_saved_config_is_found_beside_its_closed_event_file(start, tmp_path):
    job, folder = start("fit"), tmp_path / "lightning_logs/version_0"
    write_later(folder / f"events.out.tfevents.{int(time.time())}.host.{job.ranks[0].pid}.0", "")
    write_later(folder / "config.yaml", "# lightning.pytorch==2.6.0\ntrainer:\n  precision: null\n")
    assert settings_of(job).value("precision") == "fp32"


def test_an_offline_wandb_run_gives_its_latest_config(start, tmp_path):
    log = "wandb/offline-run-1/logs/debug.log"
    job = start(logs=[log])
    write_later(tmp_path / log, "config: {'bs': 2, 'workers': 1}\n12:00 config_cb None None {'bs': 4, 'a': None}\n")
    assert values(settings_of(job), "batch_size workers") == (4, 1)


def test_a_secret_in_a_models_name_is_masked(start):
    assert settings_of(start("--model", "models/hf_" + "aB3" * 10)).value("model") == "models/***"


def test_a_snapshot_carries_the_settings_and_anonymizing_hides_their_names(start, tmp_path):
    (tmp_path / "acme.yml").write_text(QLORA.replace("meta-llama", "acme") + "hub_token: hunter2\n")
    pid, snapshot, shared = start("acme.yml").ranks[0].pid, tmp_path / "a.jsonl.gz", tmp_path / "b.jsonl.gz"
    (live,) = report("-p", pid, "--duration", "1", "--export", snapshot)["jobs"]
    assert live["settings"]["batch_size"] == {"value": 1, "source": "acme.yml:5"}
    assert report("advise", snapshot)["jobs"][0]["settings"] == live["settings"]
    run("export", snapshot, "--anonymize", "--output", shared)
    assert b"hunter2" not in gzip.decompress(snapshot.read_bytes()) and b"acme" not in gzip.decompress(
        shared.read_bytes()
    )
    page = run("report", snapshot, "--markdown").stdout
    assert "Checkpointing yes" in page and "acme/" not in page


def session_with(record, change=lambda sample: sample):
    samples = list(simulate(A100, 1, [Work("python t.py --bs 7", level(50), level(4000))], 10))
    record = record._replace(job=samples[-1].processes[0].job)
    return fold([change(sample._replace(settings=(record,))) for sample in samples])


def test_an_anonymous_job_keeps_its_edits_and_its_models_size():
    record = read("axolotl train acme.yml", {"acme.yml": QLORA})
    (job,) = session_with(record, Anonymizer().anonymous).all_jobs
    assert job.settings.value("model") == "model-1-8B"
    assert [edit[:2] for edit in job.settings.edits({"batch_size": 4})] == [("file-1.yml:5", "micro_batch_size: 4")]


def test_impossible_values_in_a_snapshot_are_unknown():
    wrong = [("batch_size", "many"), ("accumulation_steps", 0), ("precision", "fp7"), ("model", 3), ("workers", True)]
    (job,) = session_with(JobSettings("", settings=tuple(Setting(*pair, "x") for pair in wrong))).all_jobs
    assert job.settings.known == []
