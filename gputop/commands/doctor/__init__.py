"""gputop doctor: what is readable here, and why not."""

import argparse
import asyncio
import os
import re
import shutil
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from gputop import __version__, units
from gputop.advisor.advice import at_least
from gputop.advisor.rules.gpu_fault import lasting_faults
from gputop.advisor.session.hardware import shares_host_memory
from gputop.catalog import Catalog
from gputop.cli.recordings import history_folder
from gputop.cli.setup import CommandContext, print_json
from gputop.collectors.jobs.feed import feed_folder, is_private
from gputop.collectors.live import LiveCollector
from gputop.commands.doctor.torch_build import TorchBuild, find_torch
from gputop.config import Config, config_folder, load_config
from gputop.errors import GputopError
from gputop.privacy.redact import printable
from gputop.recording.recorder.folder import recorder_in
from gputop.recording.recorder.history import RecordedHistory, parts_in
from gputop.render.lines import labelled
from gputop.render.palette import Appearance
from gputop.render.terminal import print_lines, text_width
from gputop.samples import Gpu, Sample

SHARED_FLAGS = ()

FIRST_PROCESS_ONLY = r"535\.\d\d\."  # their entries are longer than the binding expects
SECOND_READING_S = 0.3
HOPPER_CAPABILITY = 9
RECORDER_SILENT_S = 60  # it writes every few seconds
_MARKS = {"ok": ("● ", "good"), "note": ("○ ", "info"), "warning": ("▲ ", "warning"), "error": ("✖ ", "critical")}


class Check(NamedTuple):
    topic: str
    status: Literal["ok", "note", "warning", "error"]
    detail: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--python", metavar="PATH", help="whose torch to check (default: the python on PATH)")


def run(args: argparse.Namespace) -> int:
    checks = [Check("gputop", "ok", f"{__version__} on Python {sys.version.split()[0]}")]
    errors: list[GputopError] = []
    catalog, config, sample = Catalog(), Config(), None
    try:
        catalog = Catalog(config_folder())
        config = load_config(catalog, args.config)
        checks.append(
            Check("config", "ok", f"{args.config or config_folder()}; {len(catalog.cards)} GPUs in the catalog")
        )
    except GputopError as error:
        errors.append(error)
        checks.append(Check("config", "error", str(error)))
    try:
        collector, sample = asyncio.run(_read_twice())
        checks.append(
            Check("driver", "ok", f"{sample.host.driver or 'unknown'}, for CUDA up to {sample.host.cuda or 'unknown'}")
        )
        readers = collector.gpus.readers
        problems = [dict(readers[gpu.device.index].calls.problems) for gpu in sample.gpus]
        checks += _gpu_checks(sample.gpus, problems, catalog)
        if closed := [index for index, reader in enumerate(readers) if reader.is_forbidden]:
            checks.append(Check(f"GPU {units.index_ranges(closed)}", "note", "not shown: no permission to open it"))
        if re.match(FIRST_PROCESS_ONLY, sample.host.driver or ""):
            checks.append(Check("driver", "note", "This one may list only one process a GPU. 535.104 mends that."))
        checks.append(_process_check(sample, problems))
    except GputopError as error:
        errors.append(error)
        checks.append(Check("driver", "error", str(error)))
    checks.append(_recorder_check(history_folder(CommandContext(args, config, catalog)), config))
    checks.append(_feed_check())
    checks += _torch_checks(args.python, sample)

    if args.json:
        failure = {"error": {"code": errors[-1].code, "message": str(errors[-1])}} if errors else {}
        print_json({"schema": "gputop.doctor/1", "checks": [check._asdict() for check in checks], **failure})
    else:
        width = min(text_width(), 110)
        lines = (labelled([_MARKS[c.status], (f"{c.topic:<11}", "bold")], printable(c.detail), width) for c in checks)
        print_lines((line for group in lines for line in group), Appearance.of_terminal(args.ascii, args.light))
    if errors:  # a bad config or a missing driver has the status that every command gives it
        return errors[-1].exit_status
    return int(any(check.status == "error" for check in checks))


async def _read_twice() -> tuple[LiveCollector, Sample]:
    collector = await LiveCollector.start()
    await collector.sample()
    await asyncio.sleep(SECOND_READING_S)
    return collector, await collector.sample()


def _gpu_checks(gpus: Sequence[Gpu], problems: Sequence[dict[str, str]], catalog: Catalog) -> Iterator[Check]:
    """GPUs that are alike are reported together."""
    groups: dict[tuple[Check, ...], list[int]] = defaultdict(list)
    for gpu, unreadable in zip(gpus, problems):
        groups[tuple(_checks_of(gpu, unreadable, catalog))].append(gpu.device.index)
    for checks, indices in groups.items():
        yield from (check._replace(topic=f"GPU {units.index_ranges(indices)}") for check in checks)


def _checks_of(gpu: Gpu, problems: dict[str, str], catalog: Catalog) -> Iterator[Check]:
    name, card = gpu.device.name or "an unnamed GPU", catalog.match(gpu.device)
    if gpu.reading is None and not gpu.health.recovery_action:
        causes = Counter(problems.values()).most_common(1)
        cause = "it gave no answer in time" if gpu.status == "stale" else causes[0][0] if causes else "unknown error"
        yield Check("", "error", f"{name} cannot be read: {cause}. See `dmesg`.")
        return
    for fault in lasting_faults(gpu):
        detail = f"{name} {fault.verbs[0]} {fault.state}: {fault.evidence}. {fault.response.action}"
        yield Check("", "error" if at_least(fault.severity, "warning") else "warning", detail)
    if gpu.reading is None:
        return
    readable = sum(value not in (None, ()) for value in (*gpu.reading, *gpu.health))
    yield Check("", "ok", f"{name}: {readable} fields readable" + (f"; {card.id} in the catalog" if card else ""))
    if card is None:
        yield Check("", "note", "not in the catalog, so no peaks, price or choice of GPU: see `gputop catalog --help`")
    if gpu.health.mig_mode:
        yield Check("", "note", f"split into {units.count(len(gpu.mig), 'MIG instance')}, which report no utilization")
    if shares_host_memory(gpu.device):
        yield Check("", "note", "shares the host's memory, so `gputop pick --memory` goes by what the host has free")
    if "GPM counters" in problems:
        why = " (they need Hopper or later)" if (gpu.device.compute_capability or 0) < HOPPER_CAPABILITY else ""
        yield Check("", "note", f"no GPM counters{why}, so advice on precision rests on what you state")
    by_cause = defaultdict(list)
    for topic, cause in problems.items():
        by_cause[cause].append(topic)
    for cause, topics in by_cause.items():
        yield Check("", "note", f"{cause[0].upper()}{cause[1:]}: {', '.join(topics)}")


def _process_check(sample: Sample, problems: Sequence[dict[str, str]]) -> Check:
    unlisted = [
        gpu.device.index
        for gpu, unreadable in zip(sample.gpus, problems)
        if gpu.reading is None or ("compute processes" in unreadable and not gpu.mig)
    ]
    if unlisted:
        return Check("processes", "warning", f"those on GPU {units.index_ranges(unlisted)} could not be checked")
    unseen = sum(process.command is None for process in sample.processes)
    inferred = len({placed.pid for placed in sample.placements if placed.attribution in ("inferred", "candidate")})
    if not unseen and not inferred:
        return Check("processes", "ok", f"{len({placed.pid for placed in sample.placements})} on the GPUs, all visible")
    detail = f"the driver's pids are not this container's: {inferred} placed by inference, {unseen} not visible."
    return Check("processes", "note", f"{detail} A container started with --pid=host sees them exactly.")


def _recorder_check(folder: Path, config: Config) -> Check:
    try:
        parts = parts_in(folder)
    except GputopError as error:
        return Check("recorder", "warning", str(error))
    running, end_s = recorder_in(folder), RecordedHistory(parts).end_s()
    state = running or "none is running; `gputop record` starts one"
    if not end_s:
        return Check("recorder", "ok" if running else "note", f"{state}. No history in {folder}")
    size_mb, age_s = sum(part.segment.disk_bytes() for part in parts) / 1e6, max(time.time() - end_s, 0)
    kept = f"{units.duration(end_s - parts[0].start_s)} of history, to {units.duration(age_s)} ago"
    detail = f"{state}. {kept}: {size_mb:,.2f} MB in {folder}"
    if running and age_s > RECORDER_SILENT_S + config.interval:
        return Check("recorder", "warning", f"{detail}. It is not writing: is the disk full?")
    return Check("recorder", "ok" if running else "note", detail)


def _feed_check() -> Check:
    folder = feed_folder()
    if is_private(folder) or (not os.path.lexists(folder) and os.access(folder.parent, os.W_OK)):
        return Check("probe", "ok", f"jobs under `gputop run` report to {folder}")
    return Check("probe", "warning", f"{folder} cannot be a folder that is yours alone. GPUTOP_FEED names another.")


def _torch_checks(named_python: str | None, sample: Sample | None) -> list[Check]:
    """Check the torch of the Python that --python names, or else of the one on PATH."""
    python = named_python or shutil.which("python") or shutil.which("python3") or sys.executable
    try:
        build = find_torch(python)
    except OSError as error:
        return [Check("torch", "error" if named_python else "warning", f"cannot be imported by {python}: {error}")]
    if build is None:
        return [
            Check(
                "torch", "note", f"not installed for {python}. gputop does not need it; --python PATH checks another."
            )
        ]
    found = f"{build.version} for {python}"
    if build.cuda is None:
        return [Check("torch", "warning" if sample else "note", f"{found} is a CPU build, and cannot use a GPU")]
    problems = list(torch_mismatches(build, sample.host.cuda, sample.gpus)) if sample else []
    return [Check("torch", "ok", f"{found}, built for CUDA {build.cuda}"), *problems]


def _version(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split(".")[:2])


def torch_mismatches(build: TorchBuild, driver_cuda: str | None, gpus: Sequence[Gpu]) -> Iterator[Check]:
    if build.cuda and driver_cuda and _version(build.cuda) > _version(driver_cuda):
        needs = f"needs CUDA {build.cuda} and the driver offers {driver_cuda}"
        if _version(build.cuda)[0] > _version(driver_cuda)[0]:
            yield Check("torch", "error", f"{needs}. Upgrade the driver, or install a build for the older CUDA.")
        else:
            yield Check("torch", "note", f"{needs}. That mostly works; kernels compiled at run time may not.")
    built = [
        (kind, int(number.rstrip("af"))) for kind, _, number in (name.partition("_") for name in build.architectures)
    ]
    for capability in sorted(
        {round(gpu.device.compute_capability * 10) for gpu in gpus if gpu.device.compute_capability}
    ):
        # Machine code runs on later minor versions of its generation; PTX runs on anything later.
        if built and not any(
            n <= capability and (kind == "compute" or n // 10 == capability // 10) for kind, n in built
        ):
            has = ", ".join(build.architectures)
            yield Check("torch", "error", f"has no kernels for sm_{capability}, only {has}. Install a build that has.")
