"""Read the config files and the script that a job names, and find the configs that it saved."""

import contextlib
import os
import time
from collections.abc import Iterator

from gputop.collectors.host.procfs import TICKS_PER_S, uptime_s
from gputop.collectors.jobs.files import open_regular_file, path_for
from gputop.collectors.jobs.proctree import LocalProcess
from gputop.settings.sources import SavedConfig

MAX_FILE_BYTES = 512 * 1024  # several times the largest training script
CLOCK_SLACK_S = 0.05  # a process's start and a file's time are both rounded to a tick of the kernel's clock
MAX_DESCRIPTORS = 256  # a job opens its logs early, so they have low numbers
MAX_LOG_FOLDERS = 8
_SAVED_CONFIGS = {  # the path of each from the folder of a log that its writer, or the job, holds open
    "Hydra": ".hydra/config.yaml",
    "Lightning CLI": "config.yaml",
    "W&B": "../files/config.yaml",
}
_LIGHTNING_HEADERS = ("# lightning.pytorch==", "# pytorch_lightning==")
_LOG_NAME_PARTS = (".log", "events.out.tfevents.")


class JobFiles:
    """The files of one process. A file that was read once keeps that text, even if it is edited later."""

    def __init__(self, process: LocalProcess) -> None:
        self._pid = process.pid
        self._started_uptime_s = process.stat.start_ticks / TICKS_PER_S
        self._texts: dict[str, str | None] = {}
        self._saved: dict[str, SavedConfig] = {}

    def age_s(self) -> float:
        """Return for how long the process has run."""
        return uptime_s() - self._started_uptime_s

    def read_unchanged(self, path: str) -> str | None:
        """Return the text of a file that the process names, or None if it has changed since the process began."""
        if self._texts.get(path) is None:
            self._texts[path] = self._read(path, is_written_by_job=False)
        return self._texts[path]

    def saved_configs(self) -> list[SavedConfig]:
        """Return the configs that Hydra, Lightning and W&B have saved for this run, in that order."""
        folders = [*self._log_folders(), "."]  # Hydra may have made its output folder the working folder
        for writer, name in _SAVED_CONFIGS.items():
            texts = (self._read(os.path.join(folder, name), is_written_by_job=True) for folder in folders)
            text = next(filter(None, texts), None)
            if text and (writer != "Lightning CLI" or text.startswith(_LIGHTNING_HEADERS)):
                self._saved[writer] = SavedConfig(writer, name.replace("../files", "wandb"), text)
        return [self._saved[writer] for writer in _SAVED_CONFIGS if writer in self._saved]

    def _log_folders(self) -> list[str]:
        """Return the folders of the logs that the process has open. Its standard output may lie anywhere."""
        logs = [path for path in self._open_paths() if any(part in os.path.basename(path) for part in _LOG_NAME_PARTS)]
        return list(dict.fromkeys(map(os.path.dirname, logs)))[:MAX_LOG_FOLDERS]

    def _open_paths(self) -> Iterator[str]:
        """Yield the paths that the process has open, other than its standard input, output and error."""
        with contextlib.suppress(OSError):
            for number in os.listdir(f"/proc/{self._pid}/fd")[3:MAX_DESCRIPTORS]:
                with contextlib.suppress(OSError):
                    yield os.readlink(f"/proc/{self._pid}/fd/{number}")

    def _read(self, path: str, is_written_by_job: bool) -> str | None:
        """Return a small file's text, if it was last written after the process began, or before, as is asked."""
        file = open_regular_file(self._pid, path_for(self._pid, path))
        if file is None:
            return None
        with file, contextlib.suppress(OSError):
            status = os.fstat(file.fileno())
            is_newer = status.st_mtime > time.time() - self.age_s() + CLOCK_SLACK_S
            if is_newer == is_written_by_job and status.st_size <= MAX_FILE_BYTES:
                import webencodings

                return str(webencodings.decode(file.read(status.st_size), "utf-8")[0])
        return None
