"""Healthy, slow or faulty; or not to be judged. Only what no healthy card does counts against one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gputop import units
from gputop.advisor.advice import Advice, at_least
from gputop.advisor.session.hardware import Link, is_limit_lowered
from gputop.catalog import Card
from gputop.commands.bench.load import Load
from gputop.commands.bench.reference import Reference, power_share, reference_for
from gputop.commands.bench.results import TESTS, BenchResult, Measurement, Verdict
from gputop.errors import CHECK_FAILED, NOT_JUDGED
from gputop.samples import Gpu

HARDWARE_RULES = ("gpu-fault", "thermal-throttle", "power-throttle", "link-degraded")
SAG_NOTED, SAG_SLOW = 0.1, 0.3  # a card that its power limit holds loses some speed as it warms
POOR_TRANSFER_SHARE = 0.4  # of the link: pinned memory usually gets twice that
_FAULTS = {"wrong": "gave a wrong result", "crashed": "crashed", "hung": "hung"}


class Subject(NamedTuple):
    """What is known of the device, beside its speed."""

    gpu: Gpu | None = None
    card: Card | None = None
    load: Load | None = None
    advice: Sequence[Advice] = ()  # the rules', the most severe first

    @property
    def is_slice(self) -> bool:
        return bool(self.gpu and (self.gpu.health.mig_mode or self.gpu.device.virtual))

    @property
    def lowered_limit(self) -> str | None:
        default_w = self.gpu and (self.gpu.device.default_power_limit_w or (self.card and self.card.tdp_w))
        if self.gpu and default_w and is_limit_lowered(self.gpu.health, default_w):
            return f"{units.watts(self.gpu.health.power_limit_w)} of {units.watts(default_w)}"
        return None


class Judgement(NamedTuple):
    verdict: Verdict
    reasons: list[str]
    remarks: list[str]
    references: Mapping[str, Reference]
    slow_tests: list[str]
    advice: list[Advice]
    exit_status: int


def quantity(test: str, value: float) -> str:
    unit = TESTS[test].unit
    if unit == "gbs":
        return f"{units.three_digits(value)} GB/s"
    return units.flops(value) if unit == "tflops" else units.short_time(value / 1000)


def judge(run: BenchResult, subject: Subject, stopped: bool = False) -> Judgement:
    """`stopped`: the user ended it early."""
    references, advice = _references(run, subject), _hardware_advice(subject)
    slow_tests = [] if run.shared else _under_their_floors(run.measured, references)
    faults = [
        f"{each.label} {_FAULTS[each.outcome]}: {each.detail}" for each in run.measurements if each.outcome in _FAULTS
    ]
    slow = [_shortfall(run.measured[test], references[test]) for test in slow_tests[:2]]
    for each in advice:
        if each.rule == "gpu-fault":  # another tenant's program may have caused the lesser Xids
            faults += [each.title] * at_least(
                each.severity, "critical" if run.shared or subject.is_slice else "warning"
            )
        elif at_least(each.severity, "warning") and not _is_about_the_limit(each, subject):
            slow.append(each.title)
    sag, sagging = _sag(run)
    own_gpu = not (run.on_cpu or run.shared or subject.is_slice or subject.lowered_limit)
    slow += [sagging] * (own_gpu and sag >= SAG_SLOW)
    remarks = [*[sagging] * (sag >= SAG_NOTED and sagging not in slow), *_remarks(run, subject, references)]
    doubt = _doubt(run, subject, references, stopped)
    verdict: Verdict = "faulty" if faults else "slow" if slow else "unjudged" if doubt else "healthy"
    reasons = [*faults, *slow] or [doubt or _praise(run, subject, references)]
    return Judgement(
        verdict,
        [f"{each}." for each in reasons],
        [f"{each}." for each in remarks],
        references,
        slow_tests,
        advice,
        _exit_status(verdict, run),
    )


def _exit_status(verdict: Verdict, run: BenchResult) -> int:
    """Return 0 only for a GPU that is known to be healthy. A CPU has no reference, so its tests need only have run."""
    if verdict in ("slow", "faulty"):
        return CHECK_FAILED
    passed = verdict == "healthy" or (run.on_cpu and not _failed_tests(run))
    return 0 if passed else NOT_JUDGED


def _failed_tests(run: BenchResult) -> list[Measurement]:
    return [each for each in run.measurements if each.outcome == "failed"]


def _references(run: BenchResult, subject: Subject) -> dict[str, Reference]:
    gpu, card = subject.gpu, None if subject.is_slice else subject.card
    share = power_share(gpu.health.power_limit_w, gpu.device.default_power_limit_w, card) if gpu else 1
    link = subject.load and subject.load.link
    return {test: reference_for(each, card, link, share) for test, each in run.measured.items()}


def _hardware_advice(subject: Subject) -> list[Advice]:
    """One for each rule."""
    found = (next((a for a in subject.advice if a.rule == rule and a.actionable), None) for rule in HARDWARE_RULES)
    return list(filter(None, found))


def _is_about_the_limit(advice: Advice, subject: Subject) -> bool:
    """A limit is a setting, and a brake is not."""
    return bool(subject.lowered_limit) and advice.rule == "power-throttle" and " -pl " in (advice.paste or "")


def _under_their_floors(measured: Mapping[str, Measurement], references: Mapping[str, Reference]) -> list[str]:
    """One precision that lags behind the other is the library's choice of kernel, not the card."""
    under = {test: measured[test].value < floor for test, (_, _, floor) in references.items() if floor}
    products = all(is_under for test, is_under in under.items() if test.startswith("matmul"))
    return [test for test, is_under in under.items() if is_under and (products or not test.startswith("matmul"))]


def _standing(measurement: Measurement, reference: Reference) -> str:
    if reference.published:
        return f"{units.percent(100 * measurement.value / reference.published)} of the best published figure"
    return f"{units.percent(100 * measurement.value / (reference.peak or 1))} of its peak"


def _shortfall(measurement: Measurement, reference: Reference) -> str:
    value, floor = (quantity(measurement.test, each or 0) for each in (measurement.value, reference.floor))
    return f"{measurement.label} is {value}, {_standing(measurement, reference)}; a healthy card gives over {floor}"


def _sag(run: BenchResult) -> tuple[float, str]:
    if not (sustained := run.measured.get("sustained")):
        return 0, ""
    first, last = sustained.ends
    sag = 1 - last / first
    return sag, f"Under load it fell by {units.percent(100 * sag)}, from {units.flops(first)} to {units.flops(last)}"


def _remarks(run: BenchResult, subject: Subject, references: Mapping[str, Reference]) -> Iterator[str]:
    for test, (peak, _, _) in references.items():
        if test.startswith("transfer") and peak and run.measured[test].value < POOR_TRANSFER_SHARE * peak:
            yield f"{TESTS[test].label} uses little of the link. The host's memory or its NUMA layout may hold it back"
    judged = [reference for test, reference in references.items() if reference.floor and test != "memory"]
    if judged and subject.card and not subject.card.measured_matmul_tflops:
        yield "The catalog has no published measurement of this card, so only a large shortfall from its peak shows"


def _doubt(run: BenchResult, subject: Subject, references: Mapping[str, Reference], stopped: bool) -> str | None:
    """Why a card with nothing against it cannot be called healthy."""
    floors = {test for test, reference in references.items() if reference.floor}
    failed, link = _failed_tests(run), _far_too_slow_link(subject)
    slowing = next((each.title for each in subject.advice if each.waiting and each.rule in HARDWARE_RULES), "")
    sound = "Its results are right" + ", and the driver reports no fault" * (not run.on_cpu)
    doubts = {
        "It was stopped early": stopped,
        f"{', '.join(each.label for each in failed)} could not be measured": failed,
        "Another job used the GPU too, so these speeds are not the card's": run.shared,
        f"{slowing.partition(':')[0]}, and the run was too short to tell what that costs": slowing,
        f"Its PCIe link was at {link}, and the run was too short to tell whether it stays there": link,
        f"There is no reference for a CPU's speed. {sound}": run.on_cpu,
        f"There is no reference for the speed of a slice of a GPU. {sound}": subject.is_slice,
        f"There is no reference: this card is not in the catalog. {sound}": not subject.card,
        f"There is no reference for what was measured. {sound}": not floors,
    }
    return next((doubt for doubt, applies in doubts.items() if applies), None)


def _far_too_slow_link(subject: Subject) -> Link | None:
    """Return the PCIe link seen under load, if it would make the card slow should it last."""
    if not (subject.gpu and subject.load and (link := subject.load.link)):
        return None
    device = subject.gpu.device
    rated = Link(device.max_pcie_gen or link.gen, device.max_pcie_width or link.width)
    return link if link.is_far_below(rated) else None


def _praise(run: BenchResult, subject: Subject, references: Mapping[str, Reference]) -> str:
    judged = [test for test in ("matmul-bf16", "matmul-fp16", "matmul-fp32", "sustained") if test in references]
    shown = [test for test in judged if references[test].floor][:1] + ["memory"] * ("memory" in references)
    parts = [
        f"{TESTS[test].label} reaches {_standing(run.measured[test], references[test])}"
        for test in shown
        if references[test].floor
    ]
    limit = f"Its power limit is lowered to {subject.lowered_limit}, and it is judged by that. "
    return limit * bool(subject.lowered_limit) + ". ".join(parts)
