"""What is meant for other people holds no secret, whether or not gputop could recognise it."""

import shlex
import string
import tempfile
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gputop.cli.main import main
from gputop.commands.record.new_events import NewEvents
from gputop.privacy.command_summary import shared_form
from gputop.privacy.redact import mask_command
from scripts.simulate import A100, Work, level, simulate
from tests.commands.report.pages import snapshot, written
from tests.support import fold

STARTS = (
    "python train.py --batch-size 32 --bf16",
    "/venv/bin/python -u -m pkg.train data.batch_size=8 trainer.precision=bf16-mixed",
    "torchrun --standalone --nproc-per-node 8 /src/train.py --workers 4",
    "accelerate launch --config_file a.yaml sft.py --per_device_train_batch_size 2",
    "/venv/bin/python /venv/bin/vllm serve org/model --kv-cache-dtype fp8 --max-num-seqs 64",
    "bash run.sh",
    "./miner",
)
PLANTED = (
    "{}",
    "-{}",
    "--{}",
    "-x {}",
    "--name {}",
    "--name={}",
    "name={}",
    "{}=1",
    "{}.batch_size=8",
    "--batch-size {}",
    "--precision bf16-{}",
    "--kv-cache-dtype {}",
    "/data/{}/x",
    "/home/{}/main.py",
    "https://host/{}",
    "https://host/get.py?{}",
    "https://{}@host/x.py",
    "-c 'import x; x.y(\"{}\")'",
    "'a {} b'",
    '\'{{"a": "{}"}}\'',
)
# No secret begins with a digit or holds a word of the page, so finding one there cannot be chance.
SECRETS = st.text(string.ascii_letters + string.digits + "_", min_size=4, max_size=30).map("zq{}".format)


@st.composite
def commands_with_secrets(draw):
    """Return the words of a command and the secrets in it. They stand anywhere after the program."""
    words, secrets = draw(st.sampled_from(STARTS)).split(), draw(st.lists(SECRETS, min_size=1, max_size=3))
    for secret in secrets:
        places = [at for at in range(1, len(words) + 1) if words[at - 1] != "-m"]  # there it would be the module
        at = draw(st.sampled_from(places))
        words[at:at] = shlex.split(draw(st.sampled_from(PLANTED)).format(secret))
    return words, secrets


@cache
def eventful():
    """A job starts, holds memory idly for long enough to be named in a warning, and ends."""
    work = Work("x", level(0), level(30000), main_cpu_pct=0, workers=0, start_s=20, end_s=340)
    other = Work("x", level(0), level(30000), gpus=[1], start_s=20)  # it still runs at the end
    return list(simulate(A100, 2, [work, other], 360, 20))


def running(command):
    for sample in eventful():
        yield sample._replace(processes=tuple(process._replace(command=command) for process in sample.processes))


def alerts(samples, **options):
    session = fold([])
    news = NewEvents(session, **options)
    entries = [entry for sample in samples for _ in [session.add(sample)] for entry in news.take()]
    assert {entry.kind for entry in entries} >= {"job-start", "job-end"}
    return b"".join(entry.as_line() for entry in entries).decode()


def shared(command, capsys, *flags):
    """Return the HTML page, the Markdown page, the page's JSON and the CSV of a session with that command."""
    file = snapshot(Path(tempfile.mkdtemp(dir="."), "s.jsonl.gz"), running(command))
    texts = [written(file, *flags), written(file, *flags, output="page.md").replace("\\", "")]
    for arguments in (["report", str(file), "--json"], ["export", str(file)]):
        capsys.readouterr()
        assert main([*arguments, *flags]) == 0
        texts.append(capsys.readouterr().out)
    return texts


@given(commands_with_secrets())
@settings(max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
def test_no_planted_secret_reaches_a_page_a_csv_or_an_alert(capsys, planted):
    words, secrets = planted
    command = shlex.join(words)  # unmasked, as the worst that a recording could hold
    for text in (*shared(command, capsys), alerts(running(command))):
        assert Path(words[0]).name in text and not [secret for secret in secrets if secret in text]


@given(commands_with_secrets())
@settings(max_examples=600, derandomize=True, deadline=None)
def test_no_planted_secret_is_in_the_summary_of_a_command(planted):
    words, secrets = planted
    assert not [secret for secret in secrets if secret in shared_form(mask_command(words))]


@pytest.mark.parametrize(
    ("command", "summary"),
    [
        ("python train.py --batch-size 32", "python train.py --batch-size 32"),
        ("/v/bin/python -u /src/train.py --lr 1 --bf16 True", "python train.py --bf16 True …"),
        ("python -m torch.distributed.run --nnodes 2 a.py b.py", "python -m torch.distributed.run a.py …"),
        ("accelerate launch --config_file a.yaml sft.py", "accelerate launch sft.py …"),
        ("python /v/bin/vllm serve m --gpu-memory-utilization 0.9", "python vllm serve --gpu-memory-utilization 0.9 …"),
        ("python main.py data.batch_size=8", "python main.py batch_size=8"),
        ("python -c 'import a.py'", "python …"),
        ("ray::RayTrainWorker.run", "ray::RayTrainWorker.run"),
    ],
)
def test_the_summary_has_the_program_the_script_and_the_settings(command, summary):
    assert shared_form(command) == summary


def test_whole_commands_are_shown_when_asked_for_and_are_masked_anew(capsys):
    command = "python t.py --data /mnt/corpus --new-password plum"
    for text in (*shared(command, capsys, "--full-commands"), alerts(running(command), full_commands=True)):
        assert "--data /mnt/corpus --new-password ***" in text and "plum" not in text
    assert "idle-holder" in text


def test_what_a_script_echoed_into_a_log_is_not_on_the_page():
    table = (
        "|   0  Tesla T4  Off  | 00000000:00:04.0 Off |  0 |\n| N/A 40C P0 26W / 70W | 9MiB / 15360MiB | 0% Default |\n"
    )
    Path("job.out").write_text("+ ./fetch plum\n" + table)
    page = written("job.out")
    assert "outside the tables" in page and "plum" not in page
