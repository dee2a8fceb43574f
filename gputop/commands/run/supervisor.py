"""Run a command as if nothing stood between it and its caller.

The command shares this process's group, so the terminal and job control reach it directly. This process keeps every
signal blocked, passes on those that it alone was sent, and does nothing else that could fail or hang.

This shares no code with `gputop.children`, which promises the opposite: there a child gets a session of its own and is
killed when gputop dies. The user's job must keep the caller's terminal, signals and open files, and outlive gputop.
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
TERMINATING = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP)
# A terminal sends these to the whole group. Its hang-up, and the SIGCONT with that, go to the session's leader alone.
TERMINAL_BROADCASTS = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, *JOB_CONTROL)
SI_KERNEL = 0x80  # the `si_code` of a signal from the terminal
BROADCAST_DELAY_S = 0.03  # `timeout`, Slurm and systemd signal one process after another
SHORT_WAIT_S = 2  # for a process that has been killed, and for the watcher once the user wants gputop to end
EXEC_FAILED = 127


def callers_environment() -> dict[str, str]:
    """Return the environment as the caller gave it, without the LC_CTYPE that Python sets in the C locale."""
    environment = dict(os.environ)
    with contextlib.suppress(OSError):
        original = re.search(rb"(?:^|\0)LC_CTYPE=([^\0]*)", Path("/proc/self/environ").read_bytes())
        environment.pop("LC_CTYPE", None)
        if original:
            environment["LC_CTYPE"] = os.fsdecode(original[1])
    return environment


def release_descriptors(keep: Collection[int]) -> None:
    """Close all descriptors but standard error and `keep`, so that a pipe's reader gets EOF once the command closes it.

    Afterwards standard input is /dev/null, and standard output goes to standard error.
    """
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor != 2 and descriptor not in keep:
            with contextlib.suppress(OSError):
                os.close(descriptor)
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # fills 0 to 2, so that no later file takes their numbers
        pass
    os.close(spare)
    os.dup2(2, 1)


class _GroupSignalDetector:
    """An idle child that shows whether a signal was sent to the whole process group, or to this process alone.

    A signal does not say which it was. The child inherits this process's blocked signals, so one that was sent to the
    group stays pending for it. It is `cat` rather than a fork, so that `pkill gputop` does not match it, just as that
    does not match the user's command.
    """

    def __init__(self) -> None:
        self._pid = self._write_end = None
        with contextlib.suppress(OSError):
            read_end, self._write_end = os.pipe()  # `cat` ends when this closes, however this process ends
            try:
                actions = [(os.POSIX_SPAWN_DUP2, read_end, standard_fd) for standard_fd in (0, 1, 2)]
                self._pid = os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=actions)
            finally:
                os.close(read_end)

    def pending_signals(self) -> set[int]:
        """Return the signals that are pending for the idle child, from its bit mask in /proc. Bit 0 is signal 1."""
        try:
            match = re.search(r"^ShdPnd:\s*(\w+)", Path(f"/proc/{self._pid}/status").read_text(), re.MULTILINE)
        except OSError:
            return set()
        mask = int(match[1], 16) if match else 0
        return {number for number in RELAYED if mask & (1 << (number - 1))}

    def close(self) -> None:
        """End the process."""
        if self._write_end is not None:
            os.close(self._write_end)
        if self._pid:
            _kill_child(self._pid)


def _kill_child(pid: int) -> None:
    """Kill and reap a child, unless it has been reaped already. One that is stuck in the driver is given up on."""
    with contextlib.suppress(OSError):
        if not _try_to_reap(pid):
            os.kill(pid, signal.SIGKILL)
            deadline_s = time.monotonic() + SHORT_WAIT_S
            while not _try_to_reap(pid) and time.monotonic() < deadline_s:
                time.sleep(0.001)


def _try_to_reap(pid: int) -> bool:
    """Reap a child if it has ended, and return whether it had."""
    reaped_pid, _ = os.waitpid(pid, os.WNOHANG)
    return reaped_pid != 0


class Supervisor:
    """The parent of the user's command. It starts the command at once, or raises the OSError of trying to."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._exit_statuses: dict[int, int] = {}  # of the children that have ended, by pid
        callers_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*RELAYED, signal.SIGCHLD})
        callers_sigchld = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit statuses are lost
        read_end, write_end = os.pipe()  # it carries the errno of a failed exec, and a successful one closes it
        self.pid = os.fork()
        if self.pid == 0:
            try:
                if callers_sigchld == signal.SIG_IGN:
                    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
                _exec_command(command, environment, callers_mask)
            except OSError as error:
                os.write(write_end, bytes([error.errno or errno.ENOENT]))
            finally:
                os._exit(EXEC_FAILED)
        os.close(write_end)
        with open(read_end, "rb") as pipe:
            if message := pipe.read():
                os.waitpid(self.pid, 0)
                error_number = message[0]
                raise OSError(error_number, os.strerror(error_number))

    def wait(self) -> int:
        """Pass signals on until the command ends. Return its exit status, or minus the signal that ended it.

        A signal that was sent to the whole process group has reached the command already, and is not passed on. When
        job control suspends the command, this process suspends itself too, since the shell is waiting for it.
        """
        detector, suspend_requested = _GroupSignalDetector(), False
        while self.pid not in self._exit_statuses:
            first = signal.sigwaitinfo({*RELAYED, signal.SIGCHLD})
            if first.si_signo != signal.SIGCHLD:
                time.sleep(BROADCAST_DELAY_S)  # lets a sender that signals the processes one by one reach them all
                received = [first, *_take_pending_signals()]
                group_signals = detector.pending_signals()
                detector.close()
                self._relay(received, group_signals)
                if any(info.si_signo in JOB_CONTROL for info in received):
                    suspend_requested = True
                elif first.si_signo == signal.SIGCONT:
                    suspend_requested = False
                detector = _GroupSignalDetector()  # in the old one, a signal still pending would hide its next arrival
            stop_signal = self._reap_children()
            if stop_signal in JOB_CONTROL:
                _raise_with_default_action(stop_signal)
            elif stop_signal and suspend_requested:  # the command caught Ctrl-Z, and then stopped itself
                _raise_with_default_action(signal.SIGTSTP)
        detector.close()
        return self._exit_statuses[self.pid]

    def _relay(self, received: Sequence[signal.struct_siginfo], group_signals: set[int]) -> None:
        """Send the command each received signal that has not reached it already, and that it did not send itself."""
        from_terminal = {info.si_signo for info in received if info.si_code == SI_KERNEL}
        sent_to_group = group_signals | from_terminal.intersection(TERMINAL_BROADCASTS)
        with contextlib.suppress(OSError):
            is_in_our_group = os.getpgid(self.pid) == os.getpgrp()
            for info in received:
                has_it_already = is_in_our_group and info.si_signo in sent_to_group
                if not has_it_already and info.si_pid != self.pid:
                    os.kill(self.pid, info.si_signo)

    def _reap_children(self) -> int | None:
        """Record the status of each child that has ended. Return the signal that has stopped the command, if one has.

        It takes every child, since as a container's pid 1 this process inherits orphans.
        """
        stop_signal = None
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
                if pid == 0:
                    break
                if not os.WIFSTOPPED(status):
                    self._exit_statuses[pid] = os.waitstatus_to_exitcode(status)
                elif pid == self.pid:
                    stop_signal = os.WSTOPSIG(status)
        return stop_signal

    def wait_for_watcher(self, pid: int, timeout_s: float) -> int | None:
        """Wait for the forked monitoring process to exit, and return its status, or None if it had to be killed.

        A terminating signal, such as Ctrl-C, shortens the wait.
        """
        _take_pending_signals()  # these were meant for the command
        deadline_s = time.monotonic() + timeout_s
        self._reap_children()
        if pid not in self._exit_statuses:
            os.kill(pid, signal.SIGCONT)  # in case it has been stopped
        while pid not in self._exit_statuses and (left_s := deadline_s - time.monotonic()) > 0:
            received = signal.sigtimedwait({signal.SIGCHLD, *TERMINATING}, left_s)
            if received and received.si_signo != signal.SIGCHLD:
                deadline_s = min(deadline_s, time.monotonic() + SHORT_WAIT_S)
            self._reap_children()
        _kill_child(pid)
        return self._exit_statuses.get(pid)


def _take_pending_signals() -> list[signal.struct_siginfo]:
    """Remove and return this process's pending signals, of the kinds that are relayed to the command."""
    pending = []
    while info := signal.sigtimedwait(RELAYED, 0):
        pending.append(info)
    return pending


def _exec_command(command: Sequence[str], environment: Mapping[str, str], signal_mask: Collection[int]) -> NoReturn:
    """Put the signals back as the caller had them, and replace this process with the command."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these as it starts
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *command], environment)  # a script without its #! line


def _raise_with_default_action(number: int) -> None:
    """Let a blocked signal stop or kill this process, as it would by default. After a stop, block it again."""
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    previous_mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def exit_like_command(status: int) -> int:
    """Return the status to exit with, or if it is minus a signal's number, die of that signal as the command did.

    If this process survives the signal, as a container's pid 1 does, return 128 plus its number, as a shell would.
    """
    if status >= 0:
        return status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the command's core dump is the one to keep
    with contextlib.suppress(OSError, ValueError):
        _raise_with_default_action(-status)
    return 128 - status
