"""Run the user's command on an alert. It gets the alert on standard input, and no part of it in any other way."""

import contextlib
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
from gputop.config import Config
from gputop.recording.recorder.journal import Entry
from gputop.units import duration

RUNS_AT_MOST = (12, 300)  # for each severity, so many in so many seconds: one fault on eight GPUs gets through whole
WAITING_AT_MOST = 50
LAST_WAIT_S = 3  # for the alerts that are still to be sent as the recorder stops


class AlertCommand:
    def __init__(self, config: Config) -> None:
        command = config.alert_command or ""
        self._argv = (
            ["/bin/sh", "-c", command] if isinstance(command, str) else [os.path.expanduser(command[0]), *command[1:]]
        )
        self._timeout_s = config.alert_timeout_s
        self._running: subprocess.Popen[bytes] | None = None

    def run(self, entry: Entry) -> str | None:
        """What went wrong, if anything. What it prints goes to standard error: standard output may be JSON."""
        try:
            process = subprocess.Popen(self._argv, stdin=subprocess.PIPE, stdout=2, start_new_session=True)
        except OSError as error:
            return f"could not be started: {self._argv[0]}: {error.strerror}"
        with process:
            self._running = process
            try:
                process.communicate(entry.as_line(), self._timeout_s)
            except subprocess.TimeoutExpired:
                return f"was ended after {self._timeout_s:g} s (alert_timeout_s)"
            finally:
                self.kill()
        status = process.returncode
        return f"exited with {status}" if status > 0 else f"was ended by signal {-status}" if status else None

    def kill(self) -> None:
        """With its children, if it is still running."""
        if (process := self._running) and process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)


class Alerts:
    """One at a time and in order, in a thread, so that the recorder never waits."""

    def __init__(self, config: Config, say: Callable[[str], None]) -> None:
        self._command, self._floor, self._say = AlertCommand(config), cast(Severity, config.alert_severity), say
        self._waiting: queue.SimpleQueue[Entry | None] = queue.SimpleQueue()
        self._sent_s: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=RUNS_AT_MOST[0]))
        self._complain_s = 0.0
        self._stopped = False
        self._thread = threading.Thread(target=self._work, name="alerts", daemon=True)
        self._thread.start()

    def send(self, entry: Entry) -> None:
        if not at_least(entry.severity, self._floor):
            return
        (runs, within_s), now_s, sent_s = RUNS_AT_MOST, time.monotonic(), self._sent_s[entry.severity]
        if (len(sent_s) < runs or now_s - sent_s[0] > within_s) and self._waiting.qsize() < WAITING_AT_MOST:
            sent_s.append(now_s)
            self._waiting.put(entry)
        elif now_s >= self._complain_s:
            self._complain_s = now_s + within_s
            self._say(f"Warning: too many alerts in {duration(within_s)}. Some are only in the journal.")

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join(LAST_WAIT_S)
        if self._thread.is_alive():
            self._stopped = True
            self._command.kill()
            self._thread.join(1)

    def _work(self) -> None:
        while entry := self._waiting.get():
            if problem := "was not run, as the recorder stops" if self._stopped else self._command.run(entry):
                self._say(f"Warning: the alert command {problem}. The alert was: {entry.title}")
