"""The recorder: each sample is written and folded, and what is news is noted and told."""

from collections.abc import Callable

from gputop.advisor.session.session import Session
from gputop.commands.record.idle_backoff import IdleBackoff
from gputop.commands.record.news import News
from gputop.recording.recorder.journal import Entry
from gputop.recording.recorder.writer import Writer
from gputop.samples import Sample


class Recorder:
    def __init__(
        self,
        new_session: Callable[[], Session],
        writer: Writer,
        tell: Callable[[Entry], None],
        full_commands: bool = False,
    ) -> None:
        self._new_session, self._writer, self._tell = new_session, writer, tell
        self._full_commands = full_commands
        self._begin()

    def _begin(self) -> None:
        self.session = self._new_session()
        self._news, self._calm = News(self.session, self._full_commands), IdleBackoff()

    def add(self, sample: Sample) -> None:
        if sample.time_s < self.session.time_s:  # the clock was set back, and a session only goes forwards
            self._publish(last=True)
            self._begin()
        self._writer.add(sample)
        observed = self.session.observations
        self.session.add(sample)
        self.session.at_ease = self._calm.holds(self.session)
        if sample.events or self.session.observations is not observed:  # the rules have run
            self._publish()

    def finish(self) -> None:
        self._publish(last=True)

    def _publish(self, last: bool = False) -> None:
        for entry in self._news.take(last):
            self._writer.note(entry)
            self._tell(entry)
