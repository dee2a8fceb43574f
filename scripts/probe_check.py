"""The hardware check's part on the probe, `run` and `tune`. Without a GPU: python -m scripts.probe_check FOLDER"""

import json
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from gputop.collectors.jobs.feed import read_feed
from gputop.pytorch.inject import with_probe
from gputop.samples import Probe
from scripts.check_part import run_steps
from scripts.check_report import OUTCOME_WORDS, Result
from scripts.check_target import GPUTOP, CommandFailed, Step, Target, job_command, json_of

# The probe's targets, as docs/reference/run.md gives them.
MAX_STEP_ERROR, MAX_FLOPS_ERROR, MAX_DATA_WAIT_POINTS = 0.03, 0.05, 3
LEAST_LEAD_STEPS = 2
TUNE = [*GPUTOP, "tune", "--json", "--yes", "--trial-time", "3", "--budget", "45s"]
FITTING_BATCH, TOO_LARGE_BATCH = 4096, 65536  # for the 2 GiB that the job allows itself on a GPU


def _is_near(found: float | None, true: float, share: float) -> bool:
    return found is not None and abs(found / true - 1) <= share


def _compare_facts(name: str, facts: dict[str, Any], found: dict[str, Any]) -> Iterator[Result]:
    for field, true in facts.items():
        agrees = _is_near(found[field], true, MAX_FLOPS_ERROR) if field == "flops_per_step" else found[field] == true
        yield Result(f"{name}: {field}", agrees, f"{found[field]}; the job says {true}")


def _compare_steps(name: str, step_s: float | None, truth: Any) -> Iterator[Result]:
    agrees = _is_near(step_s, truth["step_s"], MAX_STEP_ERROR)
    yield Result(f"{name}: step time", agrees, f"{step_s} s; the job's own timers say {truth['step_s']} s", truth)
    waits = truth["gpu_waits"]
    detail = "waits cannot be counted here" if waits is None else f"{waits} waits"
    yield Result(f"{name}: no step waits for the GPU", None if waits is None else waits == 0, detail)


def compare_probe(name: str, truth: Any, probe: Probe, uuid: str | None) -> Iterator[Result]:
    """Compare a probe's last report with what `probed_job` printed."""
    counts = probe.counts
    yield from _compare_facts(name, truth["facts"] | {"gpu_uuid": uuid}, probe.facts._asdict() | counts._asdict())
    yield from _compare_steps(name, counts.timed_s and counts.timed_s / counts.timed_steps, truth)
    yield Result(f"{name}: CUDA is left for the job to start", not truth["started_cuda"], "after importing torch")


def _check_precision(precision: str, target: Target) -> Iterator[Result]:
    name, command = f"probe, {precision}", job_command("probed_job", precision, target.device)
    supported = {"tf32": target.on_gpu and target.has_bf16, "fp16": target.on_gpu, "bf16": target.has_bf16}
    if not supported.get(precision, True):
        yield Result(name, None, "not run: this device has no units for it")
        return
    with tempfile.TemporaryDirectory() as feed:
        truth = json_of(command, with_probe(target.environment, Path(feed)))
        probes = read_feed(Path(feed))
    if not probes:
        raise CommandFailed("The job ran, but its probe wrote no report.")
    yield from compare_probe(name, truth, probes[0], target.uuid)
    loss = json_of(command, target.environment)["loss"]
    yield Result(f"{name}: the last loss", loss == truth["loss"], f"{truth['loss']}; without the probe {loss}")


def compare_run(name: str, truth: Any, report: Any, uuid: str | None) -> Iterator[Result]:
    """Compare the report of `gputop run` with what `ahead_job` printed."""
    jobs = [job for job in report["jobs"] if job["probe"]]
    yield Result(f"{name}: one job, with a probe", len(jobs) == 1, f"{len(jobs)} jobs", report)
    lead_steps = truth["lead_s"] / truth["step_s"]
    yield Result(
        f"{name}: the host did run ahead", lead_steps >= LEAST_LEAD_STEPS if uuid else None, f"{lead_steps:.1f} steps"
    )
    for job in jobs:
        probe = job["probe"]
        yield Result(f"{name}: its GPU", job["gpu_uuids"] == ([uuid] if uuid else []), str(job["gpu_uuids"]))
        yield from _compare_facts(name, truth["facts"], probe)
        yield from _compare_steps(name, probe["step_s"], truth)
        wait_pct, true_pct = probe["data_wait_pct"], truth["data_wait_pct"]
        agrees = wait_pct is not None and abs(wait_pct - true_pct) <= MAX_DATA_WAIT_POINTS
        yield Result(f"{name}: data wait", agrees, f"{wait_pct}%; the job's own timers say {true_pct:.1f}%")
    if uuid:
        starved = [each["title"] for each in report["advice"] if _is_starvation(each)]
        yield Result(f"{name}: a GPU with work queued is not called starved", not starved, "; ".join(starved))


def _is_starvation(advice: Any) -> bool:
    return bool(advice["rule"] == "input-starved" and advice["severity"] != "info")


def _check_run(target: Target) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "run.json"
        files = ["--output", str(output), "--export", str(target.folder / "run.jsonl.gz"), "--force"]
        truth = json_of([*GPUTOP, "run", *files, "--", *job_command("ahead_job", target.device)], target.environment)
        report = json.loads(output.read_text())
    yield from compare_run("gputop run, host ahead", truth, report, target.uuid)


def _tune(target: Target, first: int, least: int, most: int) -> Any:
    batches = ["--batch", str(first), "--min-batch", str(least), "--max-batch", str(most)]
    job = job_command("probed_job", "fp32", target.device, "{batch}")
    return json_of([*TUNE, *batches, "--", *job], target.environment)


def _check_tune(target: Target) -> Iterator[Result]:
    tuned = _tune(target, FITTING_BATCH, 64, TOO_LARGE_BATCH) if target.on_gpu else _tune(target, 64, 64, 128)
    outcomes = {trial["values"]["batch"]: trial["outcome"] for trial in tuned["trials"]}
    yield Result("gputop tune: a recommendation", bool(tuned["recommendation"]), json.dumps(outcomes), tuned)
    expected = "gpu" if target.on_gpu else "host"
    yield Result("gputop tune: the memory that it measures", tuned["memory_of"] == expected, tuned["memory_of"])


def _check_tune_out_of_memory(target: Target) -> Iterator[Result]:
    if target.on_gpu:
        tuned = _tune(target, TOO_LARGE_BATCH, TOO_LARGE_BATCH, TOO_LARGE_BATCH)
        outcomes = [trial["outcome"] for trial in tuned["trials"]]
        yield Result(
            "gputop tune: running out of memory is a result", outcomes == ["out-of-memory"], str(outcomes), tuned
        )


# What matters most comes first, in case the time runs out.
STEPS: dict[str, Step] = {
    "gputop run, host ahead": _check_run,
    **{f"probe, {precision}": partial(_check_precision, precision) for precision in ("fp32", "bf16", "tf32", "fp16")},
    "gputop tune, out of memory": _check_tune_out_of_memory,
    "gputop tune": _check_tune,
}


def main(folder: Path) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    has_failed = False
    for result in run_steps(STEPS.items(), Target(folder, on_gpu=False)):
        print(OUTCOME_WORDS[result.passed], f"{result.check}: {result.detail}")
        has_failed |= result.passed is False
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
