"""`Advice`, the record that a rule returns, and its severities."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

from gputop.estimate.ranges import Estimate

if TYPE_CHECKING:
    from gputop.advisor.gpu_choice.ranking import Option, Ranking

Severity = Literal["critical", "warning", "suggestion", "info"]
Confidence = Literal["high", "medium", "low"]
Grade = Literal["nvml", "counters", "job", "probe", "server"]  # "job": its settings, output or stacks
SEVERITIES: tuple[Severity, ...] = ("critical", "warning", "suggestion", "info")


def at_least(severity: Severity, floor: Severity) -> bool:
    """Return whether `severity` is as severe as `floor`, or more so."""
    return SEVERITIES.index(severity) <= SEVERITIES.index(floor)


class Resumed(NamedTuple):
    """What advice about a stopped job says instead, once the job has gone back to work."""

    severity: Severity
    title: str
    action: str


class Advice(NamedTuple):
    """What one rule says about one job or GPU.

    Advice with the severity `info` is only a remark. Its title says that all is well, or why the rule cannot judge.
    """

    rule: str
    severity: Severity
    title: str
    evidence: tuple[str, ...] = ()  # what was seen
    action: str | None = None  # what to do
    paste: str | None = None  # the part of the action that is code, in one or more lines
    confidence: Confidence | None = None
    grade: Grade = "nvml"  # the kind of evidence that it rests on
    suggest: Mapping[str, str | float] = {}  # the suggested settings, for scripts
    effect: Mapping[str, Estimate] = {}  # what is predicted, such as "speedup"
    gpus: tuple[int, ...] = ()  # set if it is about only some of the job's GPUs
    changes_results: bool = False  # the model would learn something else, so the action must be shown with its code
    cause: str | None = None  # which of the rule's cases this is, where other code must tell them apart
    silences: tuple[str, ...] = ()  # later rules that would only repeat it, besides those that its rule always silences

    # Other forms of the title, so that no code has to parse one.
    title_names_gpus: bool = False  # as in "GPU 2 is too hot"
    title_after_gpus: str | None = None  # "waits for data", if the title is "The GPU waits for data"
    title_without_host: str | None = None  # set only if the title names its host
    title_if_job_ends: str | None = None  # replaces the title if the job ends while the advice holds

    if_resumed: Resumed | None = None  # replaces these parts if the job goes back to work
    sums_since_s: float | None = None  # set if it adds up all cases since then, and so replaces the advice on those
    retracts_s: float = 0  # if set, this is not shown, but withdraws the rule's false alarms of up to this length
    waiting: bool = False  # the rule needs more readings before it can judge
    decides_at_s: float | None = None  # when that wait ends, if the rule knows
    ranking: "Ranking | None" = None  # the GPUs that were compared, kept here to last as long as the finding
    pick: "Option | None" = None  # the recommended one of them

    @property
    def actionable(self) -> bool:
        """Whether the user should act on it, as against a mere remark."""
        return self.severity != "info"

    @property
    def whole_action(self) -> str | None:
        """The action followed by the code to paste, or None if there is neither."""
        return "\n".join(filter(None, (self.action, self.paste))) or None

    def title_at(self, place: str) -> str:
        """Return the title with `place`, a label such as "GPU 0-3", unless the title already names its GPUs."""
        if self.title_names_gpus:
            return self.title
        if self.title_after_gpus:
            return f"{place} {self.title_after_gpus}"
        return f"{place}: {self.title}"


def first_actionable(advice_by_rule: Mapping[str, Advice], *rule_ids: str) -> Advice | None:
    """Return the advice of the first of these rules that has advice to act on, or None."""
    for rule_id in rule_ids:
        advice = advice_by_rule.get(rule_id)
        if advice and advice.actionable:
            return advice
    return None
