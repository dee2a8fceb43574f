"""Follow the feed: which process each report is of, and which reports are the last."""

import contextlib
import os
import re
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from gputop.collectors.host.procfs import clock_step_s, own_user
from gputop.collectors.jobs.feed import (
    RUN_PREFIX,
    RunFolder,
    feed_folder,
    is_private,
    pid_space,
    read_report,
    read_run,
    usual_folder,
)
from gputop.collectors.jobs.proctree import LocalProcess, ProcessTree
from gputop.samples import Probe, Process

SILENT_S = 2  # a probe writes twice a second, so a report this old whose process is not to be found is its last
CLOCK_SLACK_S = 0.05  # files and processes are timed by the kernel's tick
LEFT_OVER_S = 3700  # every gputop that was there has read it by then, even at the longest interval
FOREIGN_LEFT_OVER_S = 7 * 86400  # whether another container's command still runs cannot be seen from here
SWEEP_EVERY_S = 600
_REPORT = re.compile(r"[0-9]+\.json")


def _began_by(started_s: float, wall_s: float) -> bool:
    return started_s + clock_step_s() <= wall_s + CLOCK_SLACK_S


class Heard(NamedTuple):
    probe: Probe
    is_alive: bool
    stand_in: Process  # what is known of its process without having seen it
    written_s: float

    @property
    def pid(self) -> int:
        return self.probe.facts.pid

    def could_be(self, process: Process) -> bool:
        """Not one that took the pid afterwards, nor an earlier one from outside the `gputop run`."""
        line = {process.pid, *process.ancestors}
        same_run = not self.stand_in.ancestors or self.stand_in.ancestors[0] in line
        return same_run and process.started_s is not None and _began_by(process.started_s, self.written_s)


class _Report:
    def __init__(self, written_s: float, probe: Probe | None, owner: LocalProcess | None) -> None:
        self.written_s, self.probe, self.owner = written_s, probe, owner
        self.is_news = True  # until it has been given as a last report


class _Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.changed_s = path, 0.0
        self.run: RunFolder | None = None  # the feed's own folder has none
        self.reports: dict[str, _Report] = {}


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _written_s(path: Path | os.DirEntry[str]) -> float:
    try:
        return os.lstat(path).st_mtime
    except OSError:
        return 0


class ProbeReader:
    def __init__(self, tree: ProcessTree, since_s: float) -> None:
        self._tree, self._since_s = tree, since_s - CLOCK_SLACK_S
        self._feed, self._pid_space = _Folder(feed_folder().absolute()), pid_space()
        self._runs: dict[str, _Folder] = {}
        self._swept_s = 0.0
        self._started_by: dict[int, RunFolder] = {}
        self.commands: set[int] = set()  # that a `gputop run` started. Each is no worker of what started gputop
        self.devices: dict[int, str | None] = {}  # the UUID that each living process gave, or None if it is on the CPU

    def starters(self, pid: int) -> tuple[int, ...]:
        """The command that a process came from, which is no longer above it if it has been orphaned."""
        run = self._started_by.get(pid)
        return (run.pid, *run.ancestors) if run and run.pid != pid else ()

    def look(self) -> None:
        """Reads what has changed. Without a feed, that takes one system call."""
        if not is_private(self._feed.path):
            self._feed.reports, self._runs = {}, {}
            return
        entries = _entries(self._feed.path)
        self._read(self._feed, entries)
        names = (entry.name for entry in entries if entry.name.startswith(RUN_PREFIX))
        self._runs = {name: self._runs.get(name) or _Folder(self._feed.path / name) for name in names}
        now_s = time.time()
        for folder in self._runs.values():
            changed_s = _written_s(folder.path)
            if changed_s != folder.changed_s or now_s - changed_s < SILENT_S or folder.run is None:
                folder.changed_s, folder.run = changed_s, folder.run or read_run(folder.path)
                if folder.run and folder.run.pid_space == self._pid_space:
                    self._read(folder, _entries(folder.path))

    def _read(self, folder: _Folder, entries: list[os.DirEntry[str]]) -> None:
        before, folder.reports = folder.reports, {}
        for entry in entries:
            if _REPORT.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                folder.reports[entry.name] = self._latest(Path(entry), before.get(entry.name))

    def _latest(self, path: Path, known: _Report | None) -> _Report:
        written_s = _written_s(path)
        if known and written_s in (known.written_s, 0):
            return known
        probe = read_report(path) or (known.probe if known else None)
        return _Report(written_s, probe, owner=known.owner if known and known.is_news else None)

    def hear(self) -> list[Heard]:
        """After the tree's scan. A process that has ended is among them once, and its report says `ended`."""
        self._started_by, self.devices = {}, {}
        self.commands = {command.pid for folder in self._runs.values() if (command := self._command(folder))}
        heard = {each.pid: each for folder in (self._feed, *self._runs.values()) for each in self._hear(folder)}
        if time.time() - self._swept_s > SWEEP_EVERY_S:
            self._sweep()
        return [heard[pid] for pid in sorted(heard)]

    def _hear(self, folder: _Folder) -> list[Heard]:
        heard, ranks_job = [], None
        for name, report in sorted(folder.reports.items()):
            if not report.is_news and not report.owner:
                continue
            report.owner = owner = report.owner or self._find_owner(folder, report)
            is_alive = owner is not None and self._is_alive(owner)
            if not is_alive:  # it may have written once more since the look
                report = folder.reports[name] = self._latest(folder.path / name, report)
                report.owner = None
            if report.probe is None:
                continue
            facts, counts = report.probe
            if owner and is_alive:
                self._note_living(owner.pid, report.probe, folder.run)
            is_last = counts.ended or (not is_alive and (owner is not None or self._has_stopped(folder, report)))
            is_stale = report.written_s < self._since_s and (counts.ended or owner is None)
            if report.is_news and not (is_last and is_stale) and (is_alive or is_last):
                pid = owner.pid if owner else facts.pid
                stand_in = _stand_in(pid, report.written_s, folder.run)._replace(rank=facts.rank)
                if folder.run and facts.rank is not None:
                    stand_in = stand_in._replace(job=(ranks_job := ranks_job or stand_in.job))
                if owner or folder.run or pid not in self._tree.by_pid:
                    probe = Probe(facts._replace(pid=pid), counts._replace(ended=is_last))
                    heard.append(Heard(probe, is_alive, stand_in, report.written_s))
            report.is_news = report.is_news and not is_last
        return heard

    def _note_living(self, pid: int, probe: Probe, run: RunFolder | None) -> None:
        if probe.facts.gpu_uuid or probe.facts.device == "cpu":
            self.devices[pid] = probe.facts.gpu_uuid
        if run:
            self._started_by[pid] = run

    def _has_stopped(self, folder: _Folder, report: _Report) -> bool:
        return time.time() - report.written_s > SILENT_S or bool(folder.run and folder.run.pid not in self.commands)

    def _is_alive(self, process: LocalProcess) -> bool:
        now = self._tree.by_pid.get(process.pid)
        return now is not None and now.started_s == process.started_s and not now.has_ended()

    def _command(self, folder: _Folder) -> LocalProcess | None:
        run = folder.run
        found = self._tree.by_pid.get(run.pid) if run and run.pid_space == self._pid_space else None
        return found if run and found and _began_by(found.started_s, run.started_s) else None

    def _find_owner(self, folder: _Folder, report: _Report) -> LocalProcess | None:
        """The pid is not enough: it may have been used again, or be one of another container's."""
        if report.probe is None:
            return None
        pid, command = report.probe.facts.pid, self._command(folder)
        suspects = [command, *self._tree.descendants(command, self.commands.__contains__)] if command else []
        if same := self._tree.by_pid.get(pid):
            named = Path(self._tree.setting(same, "GPUTOP_FEED") or "")
            if named.name == folder.path.name or (folder.path == usual_folder() and same.is_python()):
                suspects.append(same)
        found = (each for each in suspects if each.own_pid == pid and _began_by(each.started_s, report.written_s))
        return next(found, None)

    def _sweep(self) -> None:
        """By age alone, since another gputop may not have read a last report yet."""
        self._swept_s = now_s = time.time()
        for name, report in self._feed.reports.items():
            if report.probe and not report.owner and now_s - report.written_s > LEFT_OVER_S:
                with contextlib.suppress(OSError):
                    (self._feed.path / name).unlink()
        for folder in self._runs.values():
            is_foreign = folder.run is not None and folder.run.pid_space != self._pid_space
            in_use = self._command(folder) or any(report.owner for report in folder.reports.values())
            if not in_use and now_s - folder.changed_s > (FOREIGN_LEFT_OVER_S if is_foreign else LEFT_OVER_S):
                shutil.rmtree(folder.path, ignore_errors=True)


def _stand_in(pid: int, written_s: float, run: RunFolder | None) -> Process:
    """Its start is unknown, unless it is the command itself."""
    process = Process(pid, f"{pid}@{written_s:.0f}", user=own_user())
    if run is None:
        return process
    if pid == run.pid:
        return process._replace(command=run.command, started_s=round(run.started_s, 2), ancestors=run.ancestors)
    return process._replace(command=run.command, ancestors=(run.pid, *run.ancestors))
