"""Run the user's command on an alert. It gets the alert on standard input, and no part of it in any other way."""

import os
import queue
import signal
import subprocess
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import cast

from gputop.advisor.advice import Severity, at_least
from gputop.children.process import ChildProcess
from gputop.config import Config
from gputop.recording.recorder.journal import Entry
from gputop.units import duration

# The rate limit for each severity. It lets one fault on eight GPUs through whole.
MAX_RUNS, RATE_WINDOW_S = 12, 300
MAX_QUEUED = 50
FLUSH_TIMEOUT_S = 3  # for the alerts that are still to be sent as the recorder stops
STDERR_FD = 2


class AlertCommand:
    """The config's `alert_command`: a line for the shell, or a program and its arguments."""

    def __init__(self, config: Config) -> None:
        command = config.alert_command or ""
        if isinstance(command, str):
            self._argv = ["/bin/sh", "-c", command]
        else:
            self._argv = [os.path.expanduser(command[0]), *command[1:]]
        self._timeout_s = config.alert_timeout_s
        self._process: ChildProcess | None = None

    def run(self, entry: Entry) -> str | None:
        """Run the command on one alert. Return what went wrong, as words to follow "the command", or None."""
        try:
            # Its output goes to standard error, because gputop's standard output may be JSON.
            self._process = process = ChildProcess(self._argv, stdin=subprocess.PIPE, stdout=STDERR_FD)
        except OSError as error:
            return f"could not be started: {self._argv[0]}: {error.strerror}"
        with process:
            try:
                process.communicate(entry.as_line(), self._timeout_s)
            except subprocess.TimeoutExpired:
                return f"was ended after {self._timeout_s:g} s (alert_timeout_s)"
        if process.returncode > 0:
            return f"exited with {process.returncode}"
        if process.returncode < 0:
            return f"was ended by signal {-process.returncode}"
        return None

    def kill(self) -> None:
        """Kill the command and its children, if another thread is running it now."""
        process = self._process
        if process and process.returncode is None:
            process.signal_group(signal.SIGKILL)


class Alerts:
    """Sends alerts to the alert command in order, from a thread, so that the recorder never waits."""

    def __init__(self, config: Config, warn: Callable[[str], None]) -> None:
        self._command = AlertCommand(config)
        self._min_severity = cast(Severity, config.alert_severity)
        self._warn = warn
        self._queue: queue.SimpleQueue[Entry | None] = queue.SimpleQueue()  # None ends the thread
        self._send_times_s: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=MAX_RUNS))  # by severity
        self._next_warning_s = 0.0
        self._stopped = False
        self._thread = threading.Thread(target=self._run_queued, name="alerts", daemon=True)
        self._thread.start()

    def send(self, entry: Entry) -> None:
        """Queue an alert that is severe enough. If there are too many, drop it, and warn once in RATE_WINDOW_S."""
        if not at_least(entry.severity, self._min_severity):
            return
        now_s = time.monotonic()
        send_times_s = self._send_times_s[entry.severity]
        is_within_rate = len(send_times_s) < MAX_RUNS or now_s - send_times_s[0] > RATE_WINDOW_S
        if is_within_rate and self._queue.qsize() < MAX_QUEUED:
            send_times_s.append(now_s)
            self._queue.put(entry)
        elif now_s >= self._next_warning_s:
            self._next_warning_s = now_s + RATE_WINDOW_S
            self._warn(f"Warning: too many alerts in {duration(RATE_WINDOW_S)}. Some are only in the journal.")

    def close(self) -> None:
        """Give the queued alerts a few seconds to be sent, then kill the command and drop the rest."""
        self._queue.put(None)
        self._thread.join(FLUSH_TIMEOUT_S)
        if self._thread.is_alive():
            self._stopped = True
            self._command.kill()
            self._thread.join(1)

    def _run_queued(self) -> None:
        """Run the command on each queued alert, and warn of each failure. This is the thread's work."""
        while entry := self._queue.get():
            problem = "was not run, as the recorder stops" if self._stopped else self._command.run(entry)
            if problem:
                self._warn(f"Warning: the alert command {problem}. The alert was: {entry.title}")
