"""The hardware check's part on the probe, `run` and `tune`. Without a GPU: python -m scripts.probe_check FOLDER"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gputop.collectors.feed import read_feed
from gputop.pytorch.inject import with_probe
from gputop.samples import Probe

MAX_STEP_ERROR = 0.03
JOB = [sys.executable, "-m", "scripts.probed_job"]
GPUTOP = [sys.executable, "-m", "gputop"]


class Result(NamedTuple):
    check: str
    passed: bool | None  # None: recorded, with nothing to compare it with
    detail: str


def compare_probe(name: str, truth: Any, probe: Probe, uuid: str | None) -> Iterator[Result]:
    found = probe.facts._asdict() | probe.counts._asdict()
    for field, value in (truth["facts"] | {"gpu_uuid": uuid}).items():
        yield Result(f"{name}: {field}", found[field] == value, f"{found[field]}; the job says {value}")
    yield _step_time(name, (probe.counts.timed_s or 0) / max(probe.counts.timed_steps, 1), truth)
    yield Result(f"{name}: CUDA is left for the job to start", not truth["started_cuda"], "after importing torch")


def _step_time(name: str, step_s: float | None, truth: Any) -> Result:
    close = abs((step_s or 0) / truth["step_s"] - 1) <= MAX_STEP_ERROR
    return Result(f"{name}: step time", close, f"{step_s} s; the job's own timers {truth['step_s']} s")


def _run(command: list[str], environment: dict[str, str]) -> tuple[Any, str]:
    """The JSON that it printed, or None; and its last words."""
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    last = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
    return None if done.returncode else json.loads(done.stdout), last


def check_probe(folder: Path, gpu: Any, reports: dict[str, Any]) -> Iterator[Result]:
    """`gpu` is as in gputop's report, or None for the CPU."""
    uuid, device = (gpu["uuid"], "cuda") if gpu else (None, "cpu")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": uuid or ""}
    has_ampere = gpu and float(gpu["compute_capability"]) >= 8
    for precision in ["fp32", *(["tf32", "fp16", "bf16"] if has_ampere else ["fp16"] if gpu else ["bf16"])]:
        name, command = f"probe, {precision}", [*JOB, precision, device]
        with tempfile.TemporaryDirectory() as feed:
            truth, last = _run(command, with_probe(environment, Path(feed)))
            probes = read_feed(Path(feed))
        yield Result(f"{name}: the job ends well, and no step waits for the GPU", bool(truth and probes), last)
        if truth and probes:
            yield from compare_probe(name, truth, probes[0], uuid)
            bare, _ = _run(command, environment)
            yield Result(f"{name}: the last loss", bool(bare) and bare["loss"] == truth["loss"], "the same without it")
    yield from _check_run(folder, uuid, device, environment, reports)
    yield from _check_tune(device, environment, reports)


def _check_run(
    folder: Path, uuid: str | None, device: str, environment: dict[str, str], reports: dict[str, Any]
) -> Iterator[Result]:
    output = folder / "run.json"
    files = ["--output", str(output), "--export", str(folder / "run.jsonl.gz"), "--force"]
    truth, last = _run([*GPUTOP, "run", *files, "--", *JOB, "fp32", device], environment)
    jobs = [job for job in json.loads(output.read_text())["jobs"] if job["probe"]] if truth else []
    yield Result("gputop run: one job, with a probe", len(jobs) == 1, last)
    for job in jobs:
        reports["run"] = job
        yield Result("gputop run: its GPU", job["gpu_uuids"] == ([uuid] if uuid else []), str(job["gpu_uuids"]))
        yield _step_time("gputop run", job["probe"]["step_s"], truth)
        yield Result("gputop run: all that it says of the probe", None, json.dumps(job["probe"]))


def _check_tune(device: str, environment: dict[str, str], reports: dict[str, Any]) -> Iterator[Result]:
    """On a GPU, the job's 2 GiB hold the first batch and not the second."""
    first, largest = (4096, 65536) if device == "cuda" else (64, 128)
    options = ["--json", "--yes", "--trial-time", "3", "--budget", "3m"]
    batches = ["--batch", str(first), "--min-batch", str(first // 64 if device == "cuda" else first)]
    command = [*GPUTOP, "tune", *options, *batches, "--max-batch", str(largest), "--", *JOB, "fp32", device, "{batch}"]
    tuned, last = _run(command, environment)
    reports["tune"] = tuned
    yield Result("gputop tune: a recommendation", bool(tuned and tuned["recommendation"]), last)
    if tuned:
        outcomes = {trial["values"]["batch"]: trial["outcome"] for trial in tuned["trials"]}
        yield Result("gputop tune: its trials", None, json.dumps(outcomes))
        expected = "gpu" if device == "cuda" else "host"
        yield Result("gputop tune: the memory that it measures", tuned["memory_of"] == expected, tuned["memory_of"])
    if device == "cuda":
        only = ["--batch", str(largest), "--min-batch", str(largest), "--max-batch", str(largest)]
        done = subprocess.run(
            [*GPUTOP, "tune", *options, *only, "--", *JOB, "fp32", device, "{batch}"],
            env=environment,
            capture_output=True,
        )
        ends = [trial["outcome"] for trial in json.loads(done.stdout or "{}").get("trials", [])]
        yield Result("gputop tune: running out of memory is a result", ends == ["out-of-memory"], str(ends))


def main(folder: Path) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    results = list(check_probe(folder, None, {}))
    for result in results:
        print({True: "ok", False: "FAILED", None: "recorded"}[result.passed], f"{result.check}: {result.detail}")
    return int(any(result.passed is False for result in results))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
