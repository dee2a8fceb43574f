"""Read the config files and the script that a job names, and find the configs that it saved."""

import contextlib
import os
import re
import time
from collections.abc import Iterator

from gputop.collectors.host.procfs import TICKS_PER_S, uptime_s
from gputop.collectors.jobs.files import open_regular_file, path_for
from gputop.collectors.jobs.proctree import LocalProcess
from gputop.collectors.jobs.progress.discovery import Search
from gputop.settings.sources import SavedConfig

MAX_FILE_BYTES = 512 * 1024  # several times the largest training script
CLOCK_SLACK_S = 0.05  # a process's start and a file's time are both rounded to a tick of the kernel's clock
MAX_DESCRIPTORS = 256  # a job opens its logs early, so they have low numbers
MAX_LOG_FOLDERS = 8
_WANDB_LOGGED_CONFIG = r"(?m)(?:^config:|config_cb None None) (\{.*\})$"  # from wandb.init and config.update
_LIGHTNING_HEADERS = ("# lightning.pytorch==", "# pytorch_lightning==")
_LOG_NAME_PARTS = (".log", "events.out.tfevents.")


class JobFiles:
    """The files of one process. A file that was read once keeps that text, even if it is edited later."""

    def __init__(self, process: LocalProcess) -> None:
        self._process, self._pid = process, process.pid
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

    def read_model_config(self, model: str) -> str | None:
        """Return the text of the config.json of a model that the process names, or None if it is not found."""
        from gputop.collectors.jobs.settings.model_config import read_model_config  # slow to import

        data = read_model_config(self._pid, self._process.environment, model)
        return data.decode(errors="replace") if data else None

    def saved_configs(self) -> list[SavedConfig]:
        """Return the configs that Hydra, Lightning and W&B have saved for this run, in that order."""
        for folder in [*self._log_folders(), "."]:  # Hydra may have made its output folder the working folder
            for saved in self._saved_in(folder):
                self._saved.setdefault(saved.writer, saved)
                if saved.writer.startswith("W&B"):  # a job may add to this one while it runs
                    self._saved[saved.writer] = saved
        return sorted(self._saved.values())

    def _saved_in(self, folder: str) -> Iterator[SavedConfig]:
        """Yield the configs that this run has saved, going by a folder in which it has a log."""

        def read(name: str) -> str:
            return self._read(os.path.join(folder, name), is_written_by_job=True) or ""

        if (text := read(".hydra/config.yaml")) and self._has_overrides(read(".hydra/overrides.yaml")):
            yield SavedConfig("Hydra", ".hydra/config.yaml", text)
        if (text := read("config.yaml")).startswith(_LIGHTNING_HEADERS):
            yield SavedConfig("Lightning CLI", "saved config.yaml", text)
        if os.path.basename(folder) == "logs" and "wandb" in folder:
            if text := read("../files/config.yaml"):
                yield SavedConfig("W&B", "wandb/config.yaml", text)
            elif configs := re.findall(_WANDB_LOGGED_CONFIG, read("debug.log")):  # an offline run writes no config.yaml
                merges = ", ".join(reversed(configs))  # Python's dictionaries are YAML too. The first merge counts
                yield SavedConfig("W&B's log", "wandb/debug.log", f"<<: [{merges}]")

    def _has_overrides(self, saved_overrides: str) -> bool:
        """Return whether Hydra saved this process's overrides. Two runs may be given the same output folder."""
        saved = {line[2:].strip("'") for line in saved_overrides.splitlines() if line.startswith("- ")}
        given = {word for word in self._process.argv[1:] if re.match(r"[+~]*(?!hydra[./])\w[\w./@]*=", word)}
        return not saved_overrides or given == {override for override in saved if "=" in override}

    def _log_folders(self) -> list[str]:
        """Return the folders of the logs that the process writes, other than its standard output."""
        logs = [path for path in self._open_paths() if any(part in os.path.basename(path) for part in _LOG_NAME_PARTS)]
        if "fit" in self._process.argv and "Lightning CLI" not in self._saved:  # it saves its config beside these
            logs += Search().event_files_of(self._process)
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
