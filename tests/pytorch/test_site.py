"""Getting into a process, and the API, where torch plays no part."""

import ast
import json
import os
import subprocess
import sys
import time

import pytest

import gputop
from gputop.collectors.jobs.feed import SCHEMA, read_feed
from gputop.pytorch.inject import SITE, with_probe

LOOK_AROUND = """
import importlib.util, json, sys
try:
    import sitecustomize
except ImportError:
    sitecustomize = None
importlib.util.find_spec("torch")
print(json.dumps([sys.path, getattr(sitecustomize, "__file__", None), sorted(set(sys.modules) - {"gputop_probe"})]))
"""


def python(code, environment):
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    return done.stdout, done.stderr


@pytest.fixture
def feed(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUTOP_FEED", str(tmp_path / "feed"))
    return tmp_path / "feed"


@pytest.mark.parametrize("existing", [None, "print('mine ran')", "raise ValueError('mine is broken')"])
def test_a_process_without_torch_sees_what_it_would_without_the_probe(tmp_path, feed, existing):
    feed.mkdir(0o700)
    if existing:
        (tmp_path / "sitecustomize.py").write_text(existing)
    plain = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert python(LOOK_AROUND, with_probe(with_probe(plain, feed), feed)) == python(LOOK_AROUND, plain)
    assert not list(feed.iterdir())


def test_a_torch_that_the_probe_cannot_hook_costs_one_line(tmp_path, feed):
    (tmp_path / "torch.py").write_text("nn = None")
    output, errors = python("import torch; print('ran')", with_probe(os.environ, feed))
    assert output == "ran\n" and errors.startswith("gputop: the probe is off") and errors.count("\n") == 1


def test_the_probes_syntax_is_python_3_8s():
    files = list(SITE.rglob("*.py"))
    assert files and all(ast.parse(path.read_text(), feature_version=(3, 8)) for path in files)


def test_steps_can_be_told_with_neither_torch_nor_gputop_run(feed):
    code = """
import sys, gputop
before = [name for name in sys.modules if name.startswith(("gputop.", "torch"))]
with gputop.probe() as probe:
    for _ in range(12):
        probe.step(samples=4, tokens=100)
print(before, "torch" in sys.modules)
"""
    assert python(code, os.environ | {"PYTHONPATH": str(SITE.parents[2])}) == ("[] False\n", "")
    [(facts, counts)] = read_feed(feed)
    assert (counts.steps, counts.timed_steps, counts.samples, counts.tokens, counts.ended) == (12, 10, 40, 1000, True)
    assert (facts.batch_size, facts.torch, facts.workload) == (4, None, None)


def in_a_job(body):
    code = f"import gputop\nwith gputop.probe() as probe:\n    {body}\nprint('ran')"
    return python(code, os.environ | {"PYTHONPATH": str(SITE.parents[2])})


def test_a_feed_folder_that_others_can_use_is_refused_and_the_job_goes_on(feed):
    feed.mkdir()
    feed.chmod(0o777)
    output, errors = in_a_job("probe.step()")
    assert output == "ran\n" and "yours alone" in errors and errors.count("\n") == 1
    assert not list(feed.iterdir())


def test_old_reports_are_swept_away_and_nothing_else(feed):
    feed.mkdir(0o700)
    report = json.dumps({"schema": SCHEMA})
    for name, text in {
        "1.json": report,
        "2.json": report,
        "3.json": "{}",
        "4.gputop-draft": "",
        "a.json": report,
    }.items():
        (feed / name).write_text(text)
        os.utime(feed / name, (0, time.time() - (5 if name == "2.json" else 3600)))
    in_a_job("probe.step()")
    assert {path.name for path in feed.iterdir()} - {f"{read_feed(feed)[0].facts.pid}.json"} == {
        "2.json",
        "3.json",
        "a.json",
    }


def test_a_step_that_is_told_wrongly_says_so(feed):
    assert "samples must be a whole number" in in_a_job("probe.step(samples=1.5)")[1]
    with pytest.raises(RuntimeError, match="inside `with"):
        gputop.probe().step()
