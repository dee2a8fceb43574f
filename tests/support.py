"""Ways to run gputop: on the stand-in driver, or on simulated samples."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

from gputop.advisor.session.session import Session
from gputop.catalog import Catalog
from gputop.config import Config
from gputop.samples import Origin, Probe, ProbeCounts, ProbeFacts

ROOT = Path(__file__).parent.parent
SCENARIOS = sorted(path.stem for path in (ROOT / "tests/rig/scenarios").glob("*.toml"))
GPUTOP = [sys.executable, "-m", "gputop"]
MIB, GIB = 2**20, 2**30
RIG_SECRETS = ("sk-rig-NOT-A-REAL-KEY-1", "hf_rigNotARealToken2", "rigpass3", "rig-not-a-real-key-4")
catalog = cache(Catalog)


def rig(scenario, at=0, speed=1):
    """Return a command prefix that runs on the stand-in driver. `scenario` is a name, or a scenario file's text."""
    if "\n" in scenario:
        Path("scenario.toml").write_text(scenario)
        scenario = "scenario.toml"
    return [sys.executable, str(ROOT / "tests/rig/rig"), scenario, "--at", str(at), "--speed", str(speed), "--"]


def run(*arguments, under=(), **options):
    """Run gputop in a subprocess, after the command prefix `under`, and fail if it prints a traceback."""
    done = subprocess.run(
        [*under, *GPUTOP, *map(str, arguments)], capture_output=True, encoding="utf-8", timeout=180, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def _no_nan(constant):
    raise AssertionError(f"{constant} in JSON")


def report(*arguments, under=(), **options):
    """Run gputop with --json, and return its parsed output. Fail on any error, or on NaN in the JSON."""
    done = run(*arguments, "--json", under=under, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return json.loads(done.stdout, parse_constant=_no_nan)


def fold(samples, origin=None, **config):
    """Return a session with those samples added. Keyword arguments are settings of the config."""
    session = Session(origin or Origin(), Config(**config), catalog())
    for sample in samples:
        session.add(sample)
    return session


def acted_on(session):
    """Return the actionable advice from any time in the session, by rule id."""
    return {f.advice.rule: f.advice for f in reversed(session.findings.all) if f.advice.actionable}


def remarks(session):
    """Return the present advice that is a mere remark, by rule id."""
    return {f.advice.rule: f.advice for f in session.findings.current if not f.advice.actionable}


def without_processes(samples):
    """Yield the samples as an nvidia-smi log would have them: without processes or sub-second utilization."""
    for sample in samples:
        gpus = tuple(gpu._replace(reading=gpu.reading._replace(util_samples_pct=())) for gpu in sample.gpus)
        yield sample._replace(gpus=gpus, processes=(), usage=(), placements=())


def edited(samples, edit, gpus=None):
    """Yield the samples with those GPUs (by default all) changed.

    `edit(t)` returns the fields to set at that second: of a device, its reading, its health or its processes' usage.
    """
    began_s = None
    for sample in samples:
        began_s = began_s or sample.time_s
        fields = edit(sample.time_s - began_s) or {}
        if "util_pct" in fields:
            fields["util_samples_pct"] = (fields["util_pct"],) * 5
        pids = {placed.pid for placed in sample.placements if gpus is None or placed.gpu in gpus}
        yield sample._replace(
            gpus=tuple(
                gpu._replace(**{part: _with(getattr(gpu, part), fields) for part in ("device", "reading", "health")})
                if gpus is None or gpu.device.index in gpus
                else gpu
                for gpu in sample.gpus
            ),
            usage=tuple(_with(usage, fields) if usage.pid in pids else usage for usage in sample.usage),
        )


def _with(record, fields):
    """Return the record with those of the fields that it has replaced."""
    return record._replace(**{name: value for name, value in fields.items() if name in record._fields})


def finding(session, rule):
    """Return the session's one actionable finding of that rule. Fail if there are none or several."""
    (found,) = (f for f in session.findings.all if f.advice.rule == rule and f.advice.actionable)
    return found


def probed(samples, step_s=0.1, each_rank=None, on_cpu=False, totals=None, **facts):
    """Yield the samples with a simulated probe in each GPU process.

    `each_rank(n)` returns that rank's figures for one step, and `totals(steps)` any further fields of ProbeCounts.
    """
    began_s = None
    for sample in samples:
        began_s = began_s or sample.time_s
        steps = int((sample.time_s - began_s) / step_s)
        probes = []
        for rank, pid in enumerate(pids := sorted({placed.pid for placed in sample.placements})):
            known = {"device": "cpu" if on_cpu else "cuda", "workload": "train", "batch_size": 32, "workers": 0}
            known |= {"rank": rank, "world_size": len(pids)} if len(pids) > 1 else {}
            step = {"timed_s": step_s, "data_wait_s": 0, "samples": 32} | (each_rank(rank) if each_rank else {})
            sums = {name: round(steps * value, 6) for name, value in step.items()}
            counts = ProbeCounts(steps + 2, steps, **sums, **(totals(steps) if totals else {}))
            probes.append(Probe(ProbeFacts(pid, **known | facts), counts))
        sample = sample._replace(probes=tuple(probes))
        yield sample._replace(gpus=(), placements=()) if on_cpu else sample
