"""Judge a card as healthy, slow or faulty, or decline to. Only what no healthy card does counts against one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gputop import units
from gputop.advisor.advice import Advice, Severity, at_least
from gputop.advisor.session.hardware import Link, is_limit_lowered
from gputop.catalog import Card
from gputop.commands.bench.load import SustainedLoad
from gputop.commands.bench.reference import Reference, reference_for, speed_share_at_limit
from gputop.commands.bench.results import TESTS, BenchResult, Measurement, Verdict, format_value, start_and_end
from gputop.errors import CHECK_FAILED, NOT_JUDGED
from gputop.rule_list import RULES
from gputop.samples import Gpu

# The shares of speed lost during the sustained test that get a remark, and that make a card slow. A card at its power
# limit always loses some as it warms.
NOTABLE_DROP, SLOW_DROP = 0.1, 0.3
POOR_TRANSFER_SHARE = 0.4  # of the link: pinned memory usually gets twice that
SLOW_TESTS_NAMED = 2
MATMULS_BY_PREFERENCE: tuple[str, ...] = ("matmul-bf16", "matmul-fp16", "matmul-fp32", "sustained")
_FAULT_WORDS = {"wrong": "gave a wrong result", "crashed": "crashed", "hung": "hung"}  # by a test's outcome

References = Mapping[str, Reference]  # by test


class DeviceFacts(NamedTuple):
    """What is known about the device besides its speed. For a CPU that is nothing."""

    gpu: Gpu | None = None
    card: Card | None = None  # its entry in the catalog
    load: SustainedLoad | None = None
    advice: Sequence[Advice] = ()  # from the rules during the run, the most severe first

    @property
    def is_mig_or_vgpu(self) -> bool:
        """Whether it is only part of a card: a MIG instance or a virtual GPU."""
        return bool(self.gpu and (self.gpu.health.mig_mode or self.gpu.device.virtual))

    @property
    def lowered_limit(self) -> str | None:
        """Words such as "200 W of 400 W" if its power limit is under the default, and otherwise None."""
        if self.gpu is None:
            return None
        default_w = self.gpu.device.default_power_limit_w or (self.card.tdp_w if self.card else None)
        if default_w and is_limit_lowered(self.gpu.health, default_w):
            return f"{units.watts(self.gpu.health.power_limit_w)} of {units.watts(default_w)}"
        return None


class Judgement(NamedTuple):
    """The verdict on a run, with all that it rests on."""

    verdict: Verdict
    reasons: list[str]
    remarks: list[str]  # worth knowing, but no part of the verdict
    references: References
    slow_tests: list[str]
    advice: list[Advice]
    exit_status: int


def judge(run: BenchResult, device: DeviceFacts, was_stopped: bool = False) -> Judgement:
    """Judge a run. `was_stopped` says that the user ended it early."""
    references, advice = _references(run, device), _hardware_advice(device)
    slow_tests = [] if run.shared else _tests_under_floor(run.measured, references)
    faults = _faults(run, device, advice)
    slowdowns = [_describe_shortfall(run.measured[test], references[test]) for test in slow_tests[:SLOW_TESTS_NAMED]]
    slowdowns += _slowdowns_in(advice, device)
    remarks = list(_remarks(run, device, references))
    drop, drop_text = _drop_under_load(run)
    if drop >= SLOW_DROP and _has_whole_gpu(run, device):
        slowdowns.append(drop_text)
    elif drop >= NOTABLE_DROP:
        remarks.insert(0, drop_text)

    verdict: Verdict
    if faults or slowdowns:
        verdict, reasons = "faulty" if faults else "slow", [*faults, *slowdowns]
    elif obstacle := _why_run_is_unreliable(run, device, was_stopped) or _why_no_reference(run, device, references):
        verdict, reasons = "unjudged", [obstacle]
    else:
        verdict, reasons = "healthy", [_describe_health(run, device, references)]
    reasons, remarks = [f"{reason}." for reason in reasons], [f"{remark}." for remark in remarks]
    return Judgement(verdict, reasons, remarks, references, slow_tests, advice, _exit_status(verdict, run))


def _exit_status(verdict: Verdict, run: BenchResult) -> int:
    """Return 0 only for a GPU that is known to be healthy. A CPU has no reference, so its tests need only have run."""
    if verdict in ("slow", "faulty"):
        return CHECK_FAILED
    passed = verdict == "healthy" or (run.on_cpu and not run.failed)
    return 0 if passed else NOT_JUDGED


def _has_whole_gpu(run: BenchResult, device: DeviceFacts) -> bool:
    """Return whether the run had a whole GPU to itself, at its full power limit."""
    return not (run.on_cpu or run.shared or device.is_mig_or_vgpu or device.lowered_limit)


def _references(run: BenchResult, device: DeviceFacts) -> References:
    """Return the speeds that each measured test is compared with.

    The catalog's figures are for a whole card, so they are not used for a MIG instance or a virtual GPU.
    """
    gpu, card = device.gpu, None if device.is_mig_or_vgpu else device.card
    speed_share = speed_share_at_limit(gpu.health.power_limit_w, gpu.device.default_power_limit_w, card) if gpu else 1
    link = device.load.link if device.load else None
    return {test: reference_for(measurement, card, link, speed_share) for test, measurement in run.measured.items()}


def _hardware_advice(device: DeviceFacts) -> list[Advice]:
    """Return the most severe advice to act on from each rule about the hardware, in the order of the rules."""
    most_severe = {advice.rule: advice for advice in reversed(device.advice) if advice.actionable}
    return [most_severe[rule.id] for rule in RULES.values() if rule.is_hardware and rule.id in most_severe]


def _faults(run: BenchResult, device: DeviceFacts, hardware_advice: Sequence[Advice]) -> list[str]:
    """Return what shows the card to be faulty: tests that went wrong, and faults that the driver reported."""
    faults = [
        f"{test.label} {_FAULT_WORDS[test.outcome]}: {test.detail}"
        for test in run.measurements
        if test.outcome in _FAULT_WORDS
    ]
    # On a card with other tenants, one of their programs may have caused the lesser Xids.
    min_severity: Severity = "critical" if run.shared or device.is_mig_or_vgpu else "warning"
    for advice in hardware_advice:
        if advice.rule == "gpu-fault" and at_least(advice.severity, min_severity):
            faults.append(advice.title)
    return faults


def _slowdowns_in(hardware_advice: Sequence[Advice], device: DeviceFacts) -> Iterator[str]:
    """Yield the titles of warnings about throttling or the link. A lowered power limit is a setting, and no defect."""
    for advice in hardware_advice:
        is_by_choice = device.lowered_limit and advice.cause == "lowered-limit"
        if advice.rule != "gpu-fault" and at_least(advice.severity, "warning") and not is_by_choice:
            yield advice.title


def _tests_under_floor(measured: Mapping[str, Measurement], references: References) -> list[str]:
    """Return the tests that are slower than their floors, the least that a healthy card gives.

    The matmuls count only if all of them are slow: one precision that lags shows the library's choice of kernel, and
    not a fault of the card.
    """
    floors = {test: reference.floor for test, reference in references.items() if reference.floor}
    under = [test for test, floor in floors.items() if measured[test].value < floor]
    matmuls = {test for test in floors if test.startswith("matmul")}
    if matmuls.issubset(under):
        return under
    return [test for test in under if test not in matmuls]


def _share_of_reference(measurement: Measurement, reference: Reference) -> str:
    """Return words such as "91% of the best published figure", or without one, "73% of its peak"."""
    if reference.published:
        return f"{units.percent(100 * measurement.value / reference.published)} of the best published figure"
    return f"{units.percent(100 * measurement.value / (reference.peak or 1))} of its peak"


def _describe_shortfall(measurement: Measurement, reference: Reference) -> str:
    """Return a sentence that sets a slow test's value beside its floor, the least that a healthy card gives."""
    value = format_value(measurement.test, measurement.value)
    floor = format_value(measurement.test, reference.floor or 0)
    share = _share_of_reference(measurement, reference)
    return f"{measurement.label} is {value}, {share}; a healthy card gives over {floor}"


def _drop_under_load(run: BenchResult) -> tuple[float, str]:
    """Return the share of its speed that the device lost during the sustained test, and a sentence about it."""
    sustained = run.measured.get("sustained")
    if sustained is None:
        return 0, ""
    first, last = start_and_end(sustained.values)
    drop = 1 - last / first
    return drop, f"Under load it fell by {units.percent(100 * drop)}, from {units.flops(first)} to {units.flops(last)}"


def _remarks(run: BenchResult, device: DeviceFacts, references: References) -> Iterator[str]:
    """Yield remarks on slow transfers, and on a card whose matmuls can only be judged against its datasheet."""
    for test, reference in references.items():
        is_transfer = test.startswith("transfer")
        if is_transfer and reference.peak and run.measured[test].value < POOR_TRANSFER_SHARE * reference.peak:
            yield f"{TESTS[test].label} uses little of the link. The host's memory or its NUMA layout may be the limit"
    has_judged_matmul = any(reference.floor for test, reference in references.items() if test != "memory")
    if has_judged_matmul and device.card and not device.card.measured_matmul_tflops:
        yield "The catalog has no published measurement of this card, so only a large shortfall from its peak shows"


def _why_run_is_unreliable(run: BenchResult, device: DeviceFacts, was_stopped: bool) -> str | None:
    """Return why this run cannot show that the card is healthy, even though it found no fault, or None if it can."""
    if was_stopped:
        return "It was stopped early"
    if run.failed:
        return f"{', '.join(test.label for test in run.failed)} could not be measured"
    if run.shared:
        return "Another job used the GPU too, so these speeds are not the card's"
    for advice in device.advice:
        if advice.waiting and RULES[advice.rule].is_hardware:
            return f'The run was too short to settle this: "{advice.title}"'
    if link := _far_too_slow_link(device):
        return f"Its PCIe link was at {link}, and the run was too short to tell whether it stays there"
    return None


def _why_no_reference(run: BenchResult, device: DeviceFacts, references: References) -> str | None:
    """Return why there is no known speed to compare the device with, and what was checked instead, or else None."""
    if run.on_cpu:
        return "There is no reference for a CPU's speed. Its results are correct"
    checked = "Its results are correct, and the driver reports no fault"
    if device.is_mig_or_vgpu:
        return f"There is no reference for the speed of a slice of a GPU. {checked}"
    if not device.card:
        return f"There is no reference: this card is not in the catalog. {checked}"
    if not any(reference.floor for reference in references.values()):
        return f"There is no reference for what was measured. {checked}"
    return None


def _far_too_slow_link(device: DeviceFacts) -> Link | None:
    """Return the PCIe link that was seen under load, if it is far below the GPU's rated link, and otherwise None."""
    link = device.load.link if device.load else None
    if device.gpu is None or link is None:
        return None
    rated = Link(device.gpu.device.max_pcie_gen or link.gen, device.gpu.device.max_pcie_width or link.width)
    return link if link.is_far_below(rated) else None


def _describe_health(run: BenchResult, device: DeviceFacts, references: References) -> str:
    """Return the reason for calling a card healthy: how one matmul and the memory compare with their references."""
    judged = {test for test, reference in references.items() if reference.floor}
    tests = [test for test in MATMULS_BY_PREFERENCE if test in judged][:1]
    if "memory" in judged:
        tests.append("memory")
    sentences = [
        f"{TESTS[test].label} reaches {_share_of_reference(run.measured[test], references[test])}" for test in tests
    ]
    if device.lowered_limit:
        sentences.insert(0, f"Its power limit is lowered to {device.lowered_limit}, and it is judged by that")
    return ". ".join(sentences)
