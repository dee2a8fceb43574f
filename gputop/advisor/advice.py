"""What a rule returns."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

from gputop.estimate.ranges import Estimate

if TYPE_CHECKING:
    from gputop.advisor.gpu_choice.ranking import Option, Ranking

Severity = Literal["critical", "warning", "suggestion", "info"]
SEVERITIES: tuple[Severity, ...] = ("critical", "warning", "suggestion", "info")


def at_least(severity: Severity, floor: Severity) -> bool:
    return SEVERITIES.index(severity) <= SEVERITIES.index(floor)


class Advice(NamedTuple):
    """Seen (`evidence`), do (`action`), gain (`effect`) and how sure. An abstention is `info`, its title the reason."""

    rule: str
    severity: Severity
    title: str
    evidence: tuple[str, ...] = ()
    action: str | None = None
    paste: str | None = None  # the part of the action that is code, in one or more lines
    confidence: Literal["high", "medium", "low"] | None = None
    grade: Literal["nvml", "counters", "probe", "server"] = "nvml"
    suggest: Mapping[str, str | float] = {}
    effect: Mapping[str, Estimate] = {}
    gpus: tuple[int, ...] = ()  # if it is about only some of the job's
    title_if_job_ends: str | None = None
    retracts_s: float = 0  # what this rule foretold, for up to this long, has not come about; this itself is not shown
    waiting: bool = False  # it abstains only because there is no stable phase yet
    decides_at_s: float | None = None  # when that wait ends, if the rule knows
    ranking: "Ranking | None" = None  # of the choices of GPU, which so lasts as long as the finding
    pick: "Option | None" = None

    @property
    def actionable(self) -> bool:
        return self.severity != "info"

    @property
    def whole_action(self) -> str | None:
        return "\n".join(filter(None, (self.action, self.paste))) or None


def acts(found: Mapping[str, Advice], *rules: str) -> Advice | None:
    """The first of those rules' findings that is to be acted on."""
    return next((found[rule] for rule in rules if rule in found and found[rule].actionable), None)
