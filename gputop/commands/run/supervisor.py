"""Run a command as if nothing stood between it and its caller.

The command shares this process's group, so the terminal and job control reach it directly. This process keeps every
signal blocked, passes on those that it alone was sent, and does nothing else that could fail or hang.
"""

import contextlib
import errno
import os
import re
import resource
import signal
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

RELAYED = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ}
JOB_CONTROL = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
IMPATIENT = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP)
SI_KERNEL = 0x80  # the origin of a signal from the terminal
FAN_OUT_S = 0.03  # `timeout`, Slurm and systemd signal one process after another
HURRIED_S = 2


def callers_environment() -> dict[str, str]:
    """In the C locale Python sets LC_CTYPE as it starts. The kernel still has what it was given."""
    environment = dict(os.environ)
    with contextlib.suppress(OSError):
        given = re.search(rb"(?:^|\0)LC_CTYPE=([^\0]*)", Path("/proc/self/environ").read_bytes())
        environment.pop("LC_CTYPE", None)
        environment |= {"LC_CTYPE": os.fsdecode(given[1])} if given else {}
    return environment


def release_descriptors(kept: Collection[int]) -> None:
    """So that a pipe ends when the command closes it. From here on, standard output is standard error."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor != 2 and descriptor not in kept:
            with contextlib.suppress(OSError):
                os.close(descriptor)
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    os.dup2(2, 1)


class _Witness:
    """A signal does not say whether it was sent to the whole group. This idle process gets it too if it was.

    It is `cat` rather than a fork, so that `pkill gputop` passes it by as it does the command.
    """

    def __init__(self) -> None:
        self._pid = self._input = None
        with contextlib.suppress(OSError):
            read, self._input = os.pipe()  # it ends with this process, however that ends
            try:
                actions = [
                    (os.POSIX_SPAWN_DUP2, read, 0),
                    (os.POSIX_SPAWN_DUP2, read, 1),
                    (os.POSIX_SPAWN_DUP2, read, 2),
                ]
                self._pid = os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=actions)
            finally:
                os.close(read)

    def signals(self) -> set[int]:
        try:
            found = re.search(r"^ShdPnd:\s*(\w+)", Path(f"/proc/{self._pid}/status").read_text(), re.MULTILINE)
        except OSError:
            return set()
        return {number for number in RELAYED if found and int(found[1], 16) >> (number - 1) & 1}

    def dismiss(self) -> None:
        if self._input is not None:
            os.close(self._input)
        if self._pid:
            end_child(self._pid)


def end_child(pid: int) -> None:
    """Unless it has been reaped already. One that is stuck in the driver is not waited for."""
    with contextlib.suppress(OSError):
        if not os.waitpid(pid, os.WNOHANG)[0]:
            os.kill(pid, signal.SIGKILL)
            deadline = time.monotonic() + HURRIED_S
            while not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                time.sleep(0.001)


class Supervisor:
    def __init__(self, words: Sequence[str], environment: Mapping[str, str]) -> None:
        """Starts the command, or raises the OSError of trying to."""
        self._statuses: dict[int, int] = {}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*RELAYED, signal.SIGCHLD})
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit statuses are lost
        read, write = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                if on_child == signal.SIG_IGN:
                    signal.signal(signal.SIGCHLD, on_child)
                _become(words, environment, mask)
            except OSError as error:
                os.write(write, bytes([error.errno or errno.ENOENT]))
            finally:
                os._exit(127)
        os.close(write)
        with open(read, "rb") as failure:
            if number := failure.read():
                os.waitpid(self.pid, 0)
                raise OSError(number[0], os.strerror(number[0]))

    def wait(self) -> int:
        """The command's exit status, or minus the signal that ended it."""
        witness, asked_to_stop = _Witness(), False
        while self.pid not in self._statuses:
            first = signal.sigwaitinfo({*RELAYED, signal.SIGCHLD})
            if first.si_signo != signal.SIGCHLD:
                time.sleep(FAN_OUT_S)
                asked_to_stop = self._relay(first, witness) or (asked_to_stop and first.si_signo != signal.SIGCONT)
                witness = _Witness()  # only now: with a signal that has been dealt with, it would swallow the next
            stopped_by = self._reap()
            if stopped_by in JOB_CONTROL or (stopped_by and asked_to_stop):  # the shell is waiting for this process
                _take(stopped_by if stopped_by in JOB_CONTROL else signal.SIGTSTP)
        witness.dismiss()
        return self._statuses[self.pid]

    def _relay(self, first: signal.struct_siginfo, witness: _Witness) -> bool:
        """Whether one of the signals asks the command to stop."""
        received = [first, *iter(lambda: signal.sigtimedwait(RELAYED, 0), None)]
        to_all = witness.signals()
        witness.dismiss()
        # A hang-up of the terminal, and the SIGCONT with it, go to the session's leader alone.
        keys = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, *JOB_CONTROL)
        to_all |= {each.si_signo for each in received if each.si_code == SI_KERNEL and each.si_signo in keys}
        with contextlib.suppress(OSError):
            has_left = os.getpgid(self.pid) != os.getpgrp()
            for each in received:
                # What the command tells its parent is not to come back to it.
                if each.si_pid != self.pid and (has_left or each.si_signo not in to_all):
                    os.kill(self.pid, each.si_signo)
        return any(each.si_signo in JOB_CONTROL for each in received)

    def _reap(self) -> int:
        """Every child, since pid 1 inherits orphans. Returns the signal that has stopped the command, if one has."""
        stopped_by = 0
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = child
                if not os.WIFSTOPPED(status):
                    self._statuses[pid] = os.waitstatus_to_exitcode(status)
                elif pid == self.pid:
                    stopped_by = os.WSTOPSIG(status)
        return stopped_by

    def wait_for_helper(self, pid: int, limit_s: float) -> int | None:
        """Its status, or None if it had to be killed. A signal to end cuts the wait short."""
        while signal.sigtimedwait(RELAYED, 0):  # these were for the command
            pass
        deadline = time.monotonic() + limit_s
        self._reap()
        if pid not in self._statuses:
            os.kill(pid, signal.SIGCONT)
        while pid not in self._statuses and (left_s := deadline - time.monotonic()) > 0:
            received = signal.sigtimedwait({signal.SIGCHLD, *IMPATIENT}, left_s)
            if received and received.si_signo != signal.SIGCHLD:
                deadline = min(deadline, time.monotonic() + HURRIED_S)
            self._reap()
        end_child(pid)
        return self._statuses.get(pid)


def _become(words: Sequence[str], environment: Mapping[str, str], mask: Collection[int]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these as it starts
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        os.execvpe(words[0], list(words), environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *words], environment)  # a script without its #! line


def _take(number: int) -> None:
    """Let a signal do to this process what it does by default."""
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_UNBLOCK, {number}))


def end_like(status: int) -> int:
    """Dies of the same signal. Pid 1 cannot, and gets the status that a shell would give."""
    if status >= 0:
        return status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the command's core is the one to keep
    with contextlib.suppress(OSError, ValueError):
        _take(-status)
    return 128 - status
