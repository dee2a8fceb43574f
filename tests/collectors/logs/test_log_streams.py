"""Pipes, gzip, and the limits on what a file may cost."""

import gzip
import io
import json
import os
import sys
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import importing
from benchmarks import simulated_logs as logs
from gputop.cli.main import main
from gputop.collectors.files import demo_path, open_recording
from gputop.collectors.logs import log
from gputop.collectors.logs.lines import MAX_REASONS
from gputop.errors import GputopError
from gputop.recording import source
from tests.collectors.logs.reading import opened, read

CSV = logs.text_of(logs.query_csv(logs.noisy(40, 2))).encode()


def pipe_in(monkeypatch, read1):
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: False, buffer=SimpleNamespace(read1=read1)))


@pytest.mark.parametrize(
    "content", [CSV, gzip.compress(CSV), demo_path("fp32").read_bytes()], ids=["log", "gzip", "snapshot"]
)
def test_standard_input_gives_what_the_file_gives_and_gives_it_twice(monkeypatch, content):
    pipe_in(monkeypatch, io.BytesIO(content).read1)
    recording = open_recording(Path("-"))
    assert list(recording.samples()) == list(recording.samples()) == read(content)[0]


def test_a_pipe_with_a_name_is_read():
    reader, writer = os.pipe()
    os.write(writer, CSV)
    os.close(writer)
    assert list(open_recording(Path(f"/dev/fd/{reader}")).samples()) == read(CSV)[0]
    os.close(reader)


@pytest.mark.parametrize(("flags", "duration_s"), [(["--duration", "10"], 10), ([], 28)], ids=["duration", "ctrl-c"])
def test_an_endless_pipe_ends_in_a_report(monkeypatch, capsys, flags, duration_s):
    lines = islice(logs.query_csv(logs.noisy(10**9, 1)), 30)

    def read1(size):
        for line in lines:
            return line.encode() + b"\n"
        assert not flags, "it read on after the duration"
        raise KeyboardInterrupt

    monkeypatch.setattr(source, "LIVE_AFTER_S", 0)
    pipe_in(monkeypatch, read1)
    assert main(["advise", "-", "--json", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["duration_s"] == duration_s


def test_a_cut_gzip_opens_as_far_as_it_goes():
    samples, notes = read(gzip.compress(CSV)[:-200])
    assert 10 < len(samples) < 40 and samples[:-1] == read(CSV)[0][: len(samples) - 1]
    assert "gzip data is cut short" in notes[-1]


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda content: content.decode().encode("utf-16")])
def test_the_end_of_a_large_log_is_found_without_reading_the_middle(monkeypatch, pack):
    monkeypatch.setattr(log, "QUICK_BYTES", 2**17)
    monkeypatch.setattr(log, "HEAD_BYTES", 2**17)
    monkeypatch.setattr("gputop.collectors.logs.detect.HEAD_BYTES", 2**16)
    lines = list(logs.query_csv(logs.noisy(4000, 1)))
    recording = opened(pack(logs.text_of([*lines[:2000], "junk", *lines[2000:]]).encode()))
    samples = recording.samples()
    assert recording.end_s() == next(samples).time_s + 3999 and not recording.notes
    assert len(list(samples)) == 3999 and "Skipped 1 line" in recording.notes[0]


@pytest.mark.parametrize(
    ("label", "limit"),
    [
        ("a line of 256 MiB", "line of over 2 MiB"),
        ("JSON 20,000 deep", "over 32 deep"),
        ("XML 20,000 deep", "over 32 deep"),
        ("JSON of 64 MiB", "50,000 lines"),
        ("XML of 64 MiB", "50,000 lines"),
        ("XML entities", "entity"),
        ("gzip of newlines", "gzip bomb"),
        ("gzip of one row, no clock", "gzip bomb"),
    ],
)
def test_a_hostile_file_is_refused_at_its_limit(label, limit):
    with pytest.raises(GputopError, match=limit):
        read(b"".join(islice(importing.HOSTILE[label](), 5)))


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        (CSV + b"x\n" * 90_000, "50,000 lines in a row"),
        (CSV + CSV.splitlines(keepends=True)[-1] * 10_002, "stands still"),
        (b"uuid,power.draw\n" + b"".join(b"GPU-%d,70\n" % n for n in range(257)), "up to 256 GPUs"),
    ],
    ids=["junk", "one row", "gpus"],
)
def test_a_plain_file_has_limits_too(content, limit):
    with pytest.raises(GputopError, match=limit):
        read(content)


def test_a_gpu_at_rest_packs_like_a_bomb_and_still_opens():
    text = logs.text_of(logs.dcgmi([[logs.Load(0, 0, 60, 30)]] * 30_000)).encode()
    assert len(text) > source.REPEATING_BOMB_RATIO * len(packed := gzip.compress(text))
    assert len(read(packed)[0]) == 30_000


def test_a_clock_tells_a_long_rest_from_a_bomb(monkeypatch):
    monkeypatch.setattr(source, "BOMB_LINES", 1000)
    at_rest = [[logs.Load(0, 0, 60, 30)]]
    text = logs.text_of(logs.table(at_rest * 1500)).encode()
    assert len(text) > source.REPEATING_BOMB_RATIO * len(packed := gzip.compress(text))
    assert len(read(packed)[0]) == 1500
    with pytest.raises(GputopError, match="gzip bomb"):
        read(gzip.compress(logs.text_of(logs.table(at_rest)).encode() * 1500))


def test_the_reasons_for_skipping_are_bounded():
    text = "".join(f"utilization.gpu{',x' * n}\n50{',1' * n}\n50{',1' * (n + 1)}\n" for n in range(40))
    skips = [note for note in read(text)[1] if note.startswith("Skipped")]
    assert len(skips) == MAX_REASONS + 1 and skips[-1].startswith("Skipped 28 lines for other reasons")
