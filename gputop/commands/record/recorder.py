"""The recorder: write each sample to the history, run the advisor on it, and publish the new events."""

from collections.abc import Callable

from gputop.advisor.session.session import Session
from gputop.commands.record.idle_backoff import IdleBackoff
from gputop.commands.record.new_events import NewEvents
from gputop.recording.recorder.journal import Entry
from gputop.recording.recorder.writer import Writer
from gputop.samples import Sample


class Recorder:
    """Passes samples to the history's writer and to a session. Each new event goes to the journal and to `announce`."""

    def __init__(
        self,
        new_session: Callable[[], Session],
        writer: Writer,
        announce: Callable[[Entry], None],
        full_commands: bool = False,
    ) -> None:
        self._new_session = new_session
        self._writer = writer
        self._announce = announce
        self._full_commands = full_commands
        self._start_session()

    def _start_session(self) -> None:
        """Start a new session, and forget what was tracked about the one before."""
        self.session = self._new_session()
        self._new_events = NewEvents(self.session, self._full_commands)
        self._backoff = IdleBackoff()

    def add(self, sample: Sample) -> None:
        """Write the sample to the history, give it to the session that advises on it, and publish any new events."""
        if sample.time_s < self.session.time_s:  # the clock was set back, and a session only goes forwards
            self.finish()
            self._start_session()
        self._writer.add(sample)
        observations_before = self.session.observations
        self.session.add(sample)
        self.session.is_idle = self._backoff.update(self.session)
        rules_have_run = self.session.observations is not observations_before  # each run of the rules makes a new list
        if sample.events or rules_have_run:
            self._publish(self._new_events.take())

    def finish(self) -> None:
        """Publish the last events, including the repeated ones that were held back to be reported together."""
        self._publish(self._new_events.take(flush=True))

    def _publish(self, entries: list[Entry]) -> None:
        """Write the entries to the journal, and announce them."""
        for entry in entries:
            self._writer.note(entry)
            self._announce(entry)
