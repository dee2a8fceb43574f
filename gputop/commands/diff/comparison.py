"""Two runs side by side: how their set-up, metrics and advice differ."""

from dataclasses import dataclass

from gputop.advisor.advice import Advice
from gputop.commands.diff.changes import Change, compare_metrics
from gputop.commands.diff.compared_run import ComparedRun
from gputop.commands.diff.metrics import LOAD_METRICS, MEMORY, STEP_RATE, WORK_UNITS, Metric
from gputop.commands.diff.settings import EFFICIENCY_SETTINGS, HARDWARE_SETTINGS, Difference, differences


@dataclass(frozen=True)
class Comparison:
    """Run B against run A. Indexing it with a metric gives that metric's change."""

    a: ComparedRun
    b: ComparedRun
    setup: list[Difference]
    changes: dict[str, Change]  # by metric name
    same_work: bool  # the user says so, with --same-work

    @classmethod
    def of(cls, a: ComparedRun, b: ComparedRun, same_work: bool = False) -> "Comparison":
        """Compare two runs. Settings that were measured inside the job are used only if both runs have them.

        Logged steps are compared only with logged steps, since the probe counts steps and pauses in its own way.
        """
        are_logged = [bool(run.speed and run.speed.is_logged) for run in (a, b)]
        if not all(are_logged):
            a, b = (run._replace(speed=None) if is_logged else run for run, is_logged in zip((a, b), are_logged))
        if a.speed and b.speed:
            setup = differences(a.settings, b.settings, both_probed=not a.speed.is_logged)
        else:
            setup = differences(a.settings_without_probe, b.settings_without_probe)
        return cls(a, b, setup, compare_metrics(a, b), same_work)

    def __getitem__(self, metric: Metric) -> Change:
        return self.changes.get(metric.name, Change(metric, None, None))

    @property
    def runs(self) -> dict[str, ComparedRun]:
        """Both runs, by the letters that the user sees."""
        return {"A": self.a, "B": self.b}

    @property
    def speed(self) -> Change:
        """The change in the best rate that both runs have: tokens, samples or steps a second. It may have no values.

        Steps count only if a step is the same amount of work in both.
        """
        rates = [unit.rate for unit in WORK_UNITS]
        if self.same_work or not self.differing("batch_size", "accumulation_steps", "global_batch_size", "ranks"):
            rates.append(STEP_RATE)
        return next((self[rate] for rate in rates if self[rate].relative_interval), Change(STEP_RATE, None, None))

    @property
    def has_speed(self) -> bool:
        """Whether the training steps of both runs were timed, in a unit of work that can be compared."""
        return self.speed.relative_interval is not None

    @property
    def resolved_advice(self) -> list[Advice]:
        """The advice that A got and B did not."""
        return [advice for rule, advice in self.a.advice.items() if rule not in self.b.advice]

    @property
    def new_advice(self) -> list[Advice]:
        """The advice that B got and A did not."""
        return [advice for rule, advice in self.b.advice.items() if rule not in self.a.advice]

    @property
    def remaining_advice(self) -> list[Advice]:
        """B's advice from the rules that advised on both runs."""
        return [advice for rule, advice in self.b.advice.items() if rule in self.a.advice]

    @property
    def load_changes(self) -> list[Change]:
        """The GPU readings, such as utilization and power, that are known to have changed."""
        return self.changed(*LOAD_METRICS)

    def changed(self, *metrics: Metric) -> list[Change]:
        """Return the changes of those of these metrics that are known to have risen or fallen."""
        return [self[metric] for metric in metrics if self[metric].direction]

    def differing(self, *setting_names: str) -> list[str]:
        """Return those of these settings that differ between the runs, as words for a sentence."""
        labels = [difference.label for difference in self.setup if difference.name in setting_names]
        return [in_a_sentence(label.partition(",")[0]) for label in labels]

    @property
    def signs_of_different_work(self) -> list[str]:
        """The differences, in words, that suggest that a second of GPU time does not do the same work in both runs."""
        if settings := self.differing(*HARDWARE_SETTINGS, *EFFICIENCY_SETTINGS):
            return settings
        return ["memory in use"] if self[MEMORY].direction else []


def in_a_sentence(label: str) -> str:
    """Return a label in lower case, unless it starts with an abbreviation such as "GPU", or with "PyTorch"."""
    return label if label[1].isupper() or label.startswith("PyTorch") else label.lower()
