"""Start a scenario's processes as a real process tree, and end them by pid."""

import ctypes
import os
import signal
import traceback
from pathlib import Path

from . import RigError
from .clock import Clock

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


def end_with(parent: int) -> None:
    """Have this process killed when `parent` ends, even if that is killed outright, or has gone already."""
    _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


class Puppets:
    """A context manager. `pids` maps names to pids, each parent ahead of its children."""

    def __init__(self, processes: dict[str, dict], program: Path, clock: Clock, dev: Path) -> None:
        self._processes = {name: p for name, p in processes.items() if p["is_started_by_rig"]}
        self._program, self._clock, self._dev = program, clock, dev
        self.pids: dict[str, int] = {}

    def __enter__(self) -> "Puppets":
        _prctl(PR_SET_CHILD_SUBREAPER, 1)  # orphans become our children, so we can wait for them
        reports, report = os.pipe()
        try:
            self._fork_children("", report)
        finally:
            os.close(report)
        with open(reports) as lines:  # ends when every puppet is ready
            started = [line.rstrip("\n").split(" ", 1) for line in lines]
        self.pids = {name: int(pid) for pid, name in started}
        if "!" in self.pids or len(self.pids) != len(self._processes):
            self.__exit__()
            raise RigError("could not start the scenario's processes")
        return self

    def __exit__(self, *_: object) -> None:
        for pid in self.pids.values():
            try:
                if os.waitpid(pid, os.WNOHANG)[0] == 0:  # running, and certainly our child
                    (os.killpg if os.getpgid(pid) == pid else os.kill)(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
            except ChildProcessError:
                pass  # it ended earlier

    def _fork_children(self, parent: str, report: int) -> None:
        """Returns once all descendants have started, so that a parent past its `exit` cannot cut them short."""
        own, (started, starting) = os.getpid(), os.pipe()
        for name, process in self._processes.items():
            if process["parent"] == parent and os.fork() == 0:
                try:
                    end_with(own)
                    self._become(name, process, report)
                except BaseException:
                    traceback.print_exc()
                    os.write(report, b"%d !\n" % os.getpid())
                finally:
                    os._exit(1)
        os.close(starting)
        os.read(started, 1)  # each copy of `starting` closes on exec
        os.close(started)

    def _become(self, name: str, process: dict, report: int) -> None:
        if not process["parent"]:
            os.setsid()  # out of reach of the terminal's Ctrl-C
        os.write(report, f"{os.getpid()} {name}\n".encode())
        self._fork_children(name, report)
        for minor in process["holds"]:
            os.set_inheritable(os.open(self._dev / f"nvidia{minor}", os.O_RDONLY), True)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        if process["real"]:
            self._run_real_command(process)
        else:
            self._run_puppet(process, report)

    def _run_real_command(self, process: dict) -> None:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(process["log"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), 1)
        os.dup2(1, 2)
        os.execvpe(process["argv"][0], process["argv"], os.environ | process["env"])

    def _run_puppet(self, process: dict, report: int) -> None:
        comm = (process["comm"] or os.path.basename(process["argv"][0])).strip() or "python"
        start, end = self._clock.wall(process["start"]), self._clock.wall(process["exit"])
        orders, writer = os.pipe()
        os.write(writer, os.fsencode(f"{start} {end} {process['cpu']} {comm}\n"))
        os.dup2(orders, 0)
        os.dup2(report, 1)
        os.execve(self._program, process["argv"], process["env"])
