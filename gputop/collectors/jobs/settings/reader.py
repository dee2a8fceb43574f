"""Read the settings of the running jobs: once each, and again a few times while a job starts."""

import re
from collections.abc import Sequence

from gputop.collectors.jobs.settings.job_files import JobFiles
from gputop.collectors.jobs.settings.libraries import read_libraries
from gputop.collectors.jobs.watched_job import WatchedJob
from gputop.privacy.redact import mask_text, printable
from gputop.samples.settings import JobSettings
from gputop.settings.resolve import read_settings
from gputop.settings.sources import Invocation

# A job is read again when it reaches each of these ages, since it loads libraries and saves configs as it starts.
REREAD_AT_AGES_S = (5, 10, 20, 40, 80, 160, 320, 640)


class _FollowedJob:
    """The settings of one job, and when to read them again."""

    def __init__(self, job: WatchedJob) -> None:
        self.record = JobSettings(job.id)
        self._files: JobFiles | None = JobFiles(job.ranks[0])
        self._next_age_s = 0
        self._rss_bytes: int | None = None  # when it was last due

    def update(self, job: WatchedJob) -> None:
        """Read the job's settings if that is due."""
        if self._files is None or self._files.age_s() < self._next_age_s:
            return
        rss_bytes = job.ranks[0].rss_bytes()
        if job.is_opened or not self._next_age_s or rss_bytes != self._rss_bytes:  # a job that is starting grows
            self._read(job, self._files)
        age_s, self._rss_bytes = self._files.age_s(), rss_bytes
        self._next_age_s = next((age for age in REREAD_AT_AGES_S if age > age_s), 0)
        if not self._next_age_s:
            self._files = None  # which frees the texts that it keeps

    def _read(self, job: WatchedJob, files: JobFiles) -> None:
        rank = job.ranks[0]
        libraries = read_libraries(rank.pid, rank.environment)
        invocation = Invocation(
            commands=[process.argv for process in job.processes],
            environment=rank.environment,
            read_file=files.read_unchanged,
            saved_configs=files.saved_configs(),
            read_model_config=files.read_model_config,
            packages_folder=libraries.packages_folder,
            versions=libraries.versions,
        )
        record = read_settings(job.id, invocation)._replace(libraries=" ".join(libraries.names))
        if isinstance(model := record.value("model"), str):
            from gputop.collectors.jobs.settings.model_config import read_model_dimensions  # slow to import

            dimensions = read_model_dimensions(rank.pid, rank.environment, model)
            record = record._replace(models=(dimensions,) if dimensions else ())
        if not rank.has_ended():  # if it has, some of what was read may be missing
            self.record = _masked(record)


class SettingsReader:
    """Follows the settings of each job that is running."""

    def __init__(self) -> None:
        self._followed: dict[tuple[str, int], _FollowedJob] = {}  # by the job's id and the pid of its first rank

    def read(self, jobs: Sequence[WatchedJob], time_s: float) -> tuple[JobSettings, ...]:
        """Return a record for each job of which something is known."""
        earlier, self._followed = self._followed, {}
        for job in jobs:
            key = job.id, job.ranks[0].pid
            self._followed[key] = earlier.get(key) or _FollowedJob(job)
            self._followed[key].update(job)
        records = (followed.record for followed in self._followed.values())
        return tuple(record for record in records if record.settings or record.options or record.libraries)

    def close(self) -> None:
        """Do nothing: no file stays open between reads."""


def _masked(record: JobSettings) -> JobSettings:
    """Return the record with all the text that came from the job made printable, and its secrets masked."""

    def safe(text: str) -> str:
        name, line = re.split(r"(?=:[0-9]+\Z)|\Z", text)[:2]  # "keys.yaml:5" would look like a secret and its value
        return printable(mask_text(name)) + line

    settings = [
        setting._replace(value=safe(setting.value)) if isinstance(setting.value, str) else setting
        for setting in record.settings
    ]
    return record._replace(
        settings=tuple(setting._replace(source=safe(setting.source)) for setting in settings),
        options=tuple(
            option._replace(place=safe(option.place), form=printable(option.form)) for option in record.options
        ),
    )
