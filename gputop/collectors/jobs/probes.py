"""Follow the probes' reports in the feed: find the process that wrote each, and notice when a report is final."""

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
    RunCommand,
    default_feed_folder,
    feed_folder,
    is_private,
    pid_space,
    read_report,
    read_run,
)
from gputop.collectors.jobs.proctree import LocalProcess, ProcessTree
from gputop.samples import Probe, Process

MAX_REPORT_AGE_S = 2  # a probe writes twice a second, so a report this old is final if its process cannot be found
CLOCK_SLACK_S = 0.05  # files and processes are timed by the kernel's tick
DELETE_AFTER_S = 3700  # by then every gputop has read a report, even at the longest interval
DELETE_IF_REMOTE_AFTER_S = 7 * 86400  # whether another container's command still runs cannot be seen from here
CLEAN_UP_EVERY_S = 600
_REPORT_NAME = re.compile(r"[0-9]+\.json")


class ProbeReport(NamedTuple):
    """The latest report of gputop's probe inside a job, with what is known of the process that wrote it."""

    probe: Probe
    is_alive: bool
    fallback_process: Process  # describes the process if it ended without ever being seen
    written_s: float

    @property
    def pid(self) -> int:
        return self.probe.facts.pid

    def could_be_from(self, process: Process) -> bool:
        """Return whether a process with the report's pid could have written it.

        It could not if it started after the report was written, or is outside the `gputop run` that the report is from.
        """
        run_ancestors = self.fallback_process.ancestors  # the run's command first, or its parent if it is the writer
        if run_ancestors and run_ancestors[0] not in (process.pid, *process.ancestors):
            return False
        return process.started_s is not None and _had_started_by(process.started_s, self.written_s)


class _ReportFile:
    """The file to which gputop's probe inside one process writes its report, as it was last read."""

    def __init__(self, written_s: float, probe: Probe | None, writer: LocalProcess | None) -> None:
        self.written_s = written_s
        self.probe = probe  # None if the file has never been readable
        self.writer = writer  # while that is known and running
        self.is_finished = False  # it has been found to be final, and is not passed on again


class _Folder:
    """A folder of reports from gputop's probes inside jobs: the top one, or the subfolder of one `gputop run`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.modified_s = 0.0
        self.run: RunCommand | None = None  # the top folder has none
        self.files: dict[str, _ReportFile] = {}  # by name

    def read_files(self, entries: list[os.DirEntry[str]]) -> None:
        """Update `files` from a listing of the folder."""
        previous, self.files = self.files, {}
        for entry in entries:
            if _REPORT_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                self.files[entry.name] = _read_if_changed(Path(entry), previous.get(entry.name))


class ProbeReader:
    """Reads the report files that gputop's probes write from inside jobs, and finds the process that wrote each.

    Call `read_files`, then scan the process tree, and then call `match_reports`.
    """

    def __init__(self, tree: ProcessTree, since_s: float) -> None:
        self._tree = tree
        self._since_s = since_s - CLOCK_SLACK_S  # the reports of jobs that ended before this are ignored
        self._own_pid_space = pid_space()  # an id of this boot and pid namespace
        self._top_folder = _Folder(feed_folder().absolute())
        self._run_folders: dict[str, _Folder] = {}  # by name
        self._cleaned_up_s = 0.0
        # `match_reports` fills these three.
        self._run_by_pid: dict[int, RunCommand] = {}
        self.command_pids: set[int] = set()  # of the running commands that a `gputop run` started
        self.gpu_uuids: dict[int, str | None] = {}  # by pid, the GPU that each running probe names; None for the CPU

    def run_ancestors(self, pid: int) -> tuple[int, ...]:
        """Return the pid of the command that `gputop run` started above this process, and that command's ancestors.

        The result is empty if the process is that command itself, or has sent no report to a run's folder.
        """
        run = self._run_by_pid.get(pid)
        return (run.pid, *run.ancestors) if run and run.pid != pid else ()

    def read_files(self) -> None:
        """Read the report files that have changed. If their folder does not exist, this costs one system call."""
        if not is_private(self._top_folder.path):
            self._top_folder.files, self._run_folders = {}, {}
            return
        entries = _list_folder(self._top_folder.path)
        self._top_folder.read_files(entries)
        self._run_folders = {
            entry.name: self._run_folders.get(entry.name) or _Folder(Path(entry))
            for entry in entries
            if entry.name.startswith(RUN_PREFIX)
        }
        for folder in self._run_folders.values():
            self._read_run_folder(folder)

    def _read_run_folder(self, folder: _Folder) -> None:
        """Read the reports in the subfolder of one `gputop run`, if it may have changed since the last call.

        Reports from a run on another host or in another container are not read, since their pids mean nothing here.
        """
        modified_s = _modified_s(folder.path)
        # Timestamps are coarse, so a recently changed folder may have changed again without getting a new one.
        is_recent = time.time() - modified_s < MAX_REPORT_AGE_S
        if modified_s == folder.modified_s and not is_recent and folder.run is not None:
            return
        folder.modified_s = modified_s
        folder.run = folder.run or read_run(folder.path)
        if folder.run and folder.run.pid_space == self._own_pid_space:
            folder.read_files(_list_folder(folder.path))

    def match_reports(self) -> list[ProbeReport]:
        """Match each report file from inside a job to the process that wrote it, and return the reports in pid order.

        The last report of a process that has ended is returned only once, and has `counts.ended` set. This also
        refreshes `command_pids` and `gpu_uuids`, and now and then deletes old files.
        """
        self._run_by_pid, self.gpu_uuids = {}, {}
        self.command_pids = {
            command.pid for command in map(self._running_command, self._run_folders.values()) if command
        }
        reports: dict[int, ProbeReport] = {}
        for folder in (self._top_folder, *self._run_folders.values()):
            reports |= {report.pid: report for report in self._match_folder(folder)}
        if time.time() - self._cleaned_up_s > CLEAN_UP_EVERY_S:
            self._delete_old_files()
        return [reports[pid] for pid in sorted(reports)]

    def _match_folder(self, folder: _Folder) -> list[ProbeReport]:
        """Return the reports in one folder, each matched to the process that wrote it.

        A report's `fallback_process` stands in for a process that ended before gputop saw it. In the subfolder of a
        `gputop run`, those of all distributed ranks get the same job id, so that they show as one job.
        """
        reports, shared_job_id = [], None
        for name in sorted(folder.files):
            report = self._match_file(folder, name)
            if report is None:
                continue
            if folder.run and report.probe.facts.rank is not None:
                shared_job_id = shared_job_id or report.fallback_process.job
                report = report._replace(fallback_process=report.fallback_process._replace(job=shared_job_id))
            reports.append(report)
        return reports

    def _match_file(self, folder: _Folder, name: str) -> ProbeReport | None:
        """Find the process that wrote one report file, and return the report.

        Return None if its final report was returned before, or if `_take_report` holds it back.
        """
        file = folder.files[name]
        if file.is_finished and not file.writer:
            return None
        writer = file.writer = file.writer or self._find_writer(folder, file)
        is_alive = writer is not None and self._is_alive(writer)
        if not is_alive:  # it may have written once more since `read_files`
            file = folder.files[name] = _read_if_changed(folder.path / name, file)
            file.writer = None
        elif writer and file.probe:
            self._note_running_probe(writer.pid, file.probe, folder.run)
        return None if file.is_finished else self._take_report(folder, file, writer, is_alive)

    def _take_report(
        self, folder: _Folder, file: _ReportFile, writer: LocalProcess | None, is_alive: bool
    ) -> ProbeReport | None:
        """Return the report in a file under the local pid of the process that wrote it, or None to show none.

        A report is final if it says so or its process has ended, and the file is then marked as finished. If the
        `writer` was not found among the processes, the report is returned only once it is final.
        """
        if file.probe is None:
            return None
        facts, counts = file.probe
        if writer:
            is_final = counts.ended or not is_alive
            had_ended_when_written = counts.ended
        else:
            is_final = had_ended_when_written = counts.ended or self._writer_must_have_ended(folder, file)
        file.is_finished = is_final
        if had_ended_when_written and file.written_s < self._since_s:  # it was over before gputop began to watch
            return None
        if writer is None:
            pid_belongs_to_another_process = folder.run is None and facts.pid in self._tree.by_pid
            if not is_final or pid_belongs_to_another_process:
                return None
        pid = writer.pid if writer else facts.pid
        probe = Probe(facts._replace(pid=pid), counts._replace(ended=is_final))
        fallback = _fallback_process(pid, file.written_s, folder.run)._replace(rank=facts.rank)
        return ProbeReport(probe, is_alive, fallback, file.written_s)

    def _note_running_probe(self, pid: int, probe: Probe, run: RunCommand | None) -> None:
        """Record which GPU a running process says that it uses, and which `gputop run` it belongs to.

        `probe` is the latest report of gputop's code inside that process. A process on the CPU gets the UUID None.
        """
        if probe.facts.gpu_uuid or probe.facts.device == "cpu":
            self.gpu_uuids[pid] = probe.facts.gpu_uuid
        if run:
            self._run_by_pid[pid] = run

    def _writer_must_have_ended(self, folder: _Folder, file: _ReportFile) -> bool:
        """Return whether the process that wrote a report file, and cannot be found, must have ended.

        It has if the command of its `gputop run` has ended, or the file is old: a live one is rewritten twice a second.
        """
        command_has_ended = folder.run is not None and folder.run.pid not in self.command_pids
        return command_has_ended or time.time() - file.written_s > MAX_REPORT_AGE_S

    def _is_alive(self, process: LocalProcess) -> bool:
        """Check now that the process still runs, and that its pid has not been reused."""
        current = self._tree.by_pid.get(process.pid)
        return current is not None and current.started_s == process.started_s and not current.has_ended()

    def _running_command(self, folder: _Folder) -> LocalProcess | None:
        """Return the process that a `gputop run` started, given the run's folder, or None unless it still runs here."""
        run = folder.run
        if run is None or run.pid_space != self._own_pid_space:
            return None
        process = self._tree.by_pid.get(run.pid)
        return process if process and _had_started_by(process.started_s, run.started_s) else None

    def _find_writer(self, folder: _Folder, file: _ReportFile) -> LocalProcess | None:
        """Return the process that wrote a report, or None if it cannot be found.

        The pid in the report is not enough: it may have been reused, or be a pid of another container.
        """
        if file.probe is None:
            return None
        pid, command = file.probe.facts.pid, self._running_command(folder)
        candidates = [command, *self._tree.descendants(command, stop_at=self.command_pids)] if command else []
        same_pid = self._tree.by_pid.get(pid)
        if same_pid and self._may_write_to(same_pid, folder):
            candidates.append(same_pid)
        for candidate in candidates:
            if candidate.namespace_pid == pid and _had_started_by(candidate.started_s, file.written_s):
                return candidate
        return None

    def _may_write_to(self, process: LocalProcess, folder: _Folder) -> bool:
        """Return whether gputop's probe, if it is inside this process, would write its reports to this folder.

        That is the folder which GPUTOP_FEED names, or the default folder for any Python process.
        """
        named_folder = Path(self._tree.getenv(process, "GPUTOP_FEED") or "")
        return named_folder.name == folder.path.name or (folder.path == default_feed_folder() and process.is_python())

    def _delete_old_files(self) -> None:
        """Delete the reports and subfolders that are long unused. Another gputop may still need a newer one."""
        self._cleaned_up_s = now_s = time.time()
        for name, file in self._top_folder.files.items():
            if file.probe and not file.writer and now_s - file.written_s > DELETE_AFTER_S:
                with contextlib.suppress(OSError):
                    (self._top_folder.path / name).unlink()
        for folder in self._run_folders.values():
            if self._is_abandoned(folder, now_s):
                shutil.rmtree(folder.path, ignore_errors=True)

    def _is_abandoned(self, folder: _Folder, now_s: float) -> bool:
        """Return whether the subfolder of a `gputop run` has no running process, and is old enough to delete.

        One from another host or container is kept for longer, because its processes cannot be seen from here.
        """
        if self._running_command(folder) or any(file.writer for file in folder.files.values()):
            return False
        is_from_another_host_or_container = folder.run is not None and folder.run.pid_space != self._own_pid_space
        return now_s - folder.modified_s > (
            DELETE_IF_REMOTE_AFTER_S if is_from_another_host_or_container else DELETE_AFTER_S
        )


def _had_started_by(process_started_s: float, wall_clock_s: float) -> bool:
    """Return whether a process had started by that time, allowing for any change to the clock since gputop started."""
    return process_started_s + clock_step_s() <= wall_clock_s + CLOCK_SLACK_S


def _list_folder(folder: Path) -> list[os.DirEntry[str]]:
    """Return a folder's entries, or none if it cannot be read."""
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _modified_s(path: Path) -> float:
    """Return when a file was last modified, in Unix time, or 0 if it has gone."""
    try:
        return os.lstat(path).st_mtime
    except OSError:
        return 0


def _read_if_changed(path: Path, previous: _ReportFile | None) -> _ReportFile:
    """Return `previous` if the file is unchanged or gone, or else read it. An unreadable file keeps its last report."""
    written_s = _modified_s(path)
    if previous is None:
        return _ReportFile(written_s, read_report(path), writer=None)
    if written_s in (previous.written_s, 0):
        return previous
    # After a final report, a new one is from another process with the same pid.
    writer = None if previous.is_finished else previous.writer
    return _ReportFile(written_s, read_report(path) or previous.probe, writer)


def _fallback_process(pid: int, written_s: float, run: RunCommand | None) -> Process:
    """Return a stand-in record for a process that wrote a report at `written_s`, and may have ended unseen.

    It is built from what `gputop run` saved of its command, if anything. The start time is known only if the process is
    that command itself.
    """
    process = Process(pid, job=f"{pid}@{written_s:.0f}", user=own_user())
    if run is None:
        return process
    if pid == run.pid:
        return process._replace(command=run.command, started_s=round(run.started_s, 2), ancestors=run.ancestors)
    return process._replace(command=run.command, ancestors=(run.pid, *run.ancestors))
