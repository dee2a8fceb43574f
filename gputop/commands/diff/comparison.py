"""Two runs side by side: how their set-up, figures and advice differ."""

from dataclasses import dataclass

from gputop.advisor.advice import Advice
from gputop.commands.diff.changes import Change, changes_of
from gputop.commands.diff.compared_run import ComparedRun
from gputop.commands.diff.metrics import MEMORY, METRICS, STEP_RATE, UNITS, Metric
from gputop.commands.diff.settings import HARDWARE, WORK, Difference, differences


@dataclass(frozen=True)
class Comparison:
    a: ComparedRun
    b: ComparedRun
    setup: list[Difference]
    changes: dict[str, Change]
    same_work: bool  # the user's word for it

    @classmethod
    def of(cls, a: ComparedRun, b: ComparedRun, same_work: bool = False) -> "Comparison":
        """What a probe measured is not set against what a command line says."""
        setup = (
            differences(a.settings, b.settings, measured=True)
            if a.speed and b.speed
            else differences(a.stated, b.stated)
        )
        return cls(a, b, setup, changes_of(a, b), same_work)

    def __getitem__(self, metric: Metric) -> Change:
        return self.changes.get(metric.name, Change(metric, None, None))

    @property
    def pace(self) -> Change:
        """The figure that says which is faster. It has no interval if there is none."""
        alike = self.same_work or not self.differing("batch_size", "accumulation_steps", "ranks")
        rates = [*(unit.rate for unit in UNITS), *[STEP_RATE] * alike]
        return next((self[rate] for rate in rates if self[rate].relative), Change(STEP_RATE, None, None))

    @property
    def gone(self) -> list[Advice]:
        return [advice for rule, advice in self.a.advice.items() if rule not in self.b.advice]

    @property
    def new(self) -> list[Advice]:
        return [advice for rule, advice in self.b.advice.items() if rule not in self.a.advice]

    @property
    def kept(self) -> list[Advice]:
        return [advice for rule, advice in self.b.advice.items() if rule in self.a.advice]

    @property
    def moved(self) -> list[Change]:
        return [self[metric] for metric in METRICS if self[metric].direction]

    def differing(self, *names: str) -> list[str]:
        return [in_a_sentence(each.label.partition(",")[0]) for each in self.setup if each.name in names]

    @property
    def unlike(self) -> list[str]:
        """The signs that a second of GPU time does not do the same work in both."""
        return self.differing(*HARDWARE, *WORK) or ["memory in use"] * bool(self[MEMORY].direction)


def in_a_sentence(label: str) -> str:
    return label if label[1].isupper() or label.startswith("PyTorch") else label.lower()
