"""A GPU that is lost, does not answer, reports errors or needs a reset. No check may pass over that."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gputop import recovery
from gputop.advisor.advice import SEVERITIES, Advice, Severity
from gputop.advisor.observation import Observation
from gputop.advisor.session.track import GpuTrack
from gputop.advisor.xids import FOLLOW_DRIVER, INVESTIGATE, REBOOT, RESET, RESET_LATER, Response, look_up_xid
from gputop.samples import Gpu
from gputop.units import clock, count, duration, gpus_are

RULE = "gpu-fault"
SILENT_S, SILENT_READINGS = 8, 2.5  # a GPU must be silent for both: one slow answer is no fault
XID_SHOWN_S = 600  # an Xid is an event, not a state, so it is reported for only this long
EVIDENCE_LINES = 6

MOVE = Response(
    "critical", "Move the job to another node, and have this one reset or rebooted. The kernel log has the cause."
)
DRAIN = Response("critical", "Start no new job on it. Once its jobs have ended or saved, have it reset.")
_RESPONSES_TO_DRIVER = {recovery.RESET: RESET, recovery.REBOOT: REBOOT, recovery.DRAIN_AND_RESET: DRAIN}


class Fault(NamedTuple):
    """One thing that is wrong with a GPU."""

    state: str  # follows "GPU 2" and the verb
    evidence: str
    response: Response
    verbs: tuple[str, str] = ("is", "are")  # for one GPU, and for several

    @property
    def severity(self) -> Severity:
        return self.response.severity


def gpu_fault(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Report the faults of the job's GPUs, with the most severe one as the title."""
    faults = [(fault, track.index) for track in observation.tracks for fault in _faults(track, observation.time_s)]
    if not faults:
        return None
    # A harmless Xid on one GPU must not put that GPU in the finding about another's fault.
    faults = [(fault, index) for fault, index in faults if fault.severity != "info"] or faults
    faults.sort(key=lambda pair: SEVERITIES.index(pair[0].severity))
    worst, _ = faults[0]
    gpus = sorted({index for _, index in faults})
    gpus_in_worst_state = [index for fault, index in faults if fault.state == worst.state]
    evidence = [f"GPU {index}: {fault.evidence}" if len(gpus) > 1 else fault.evidence for fault, index in faults]
    return Advice(
        RULE,
        worst.severity,
        f"{gpus_are(gpus_in_worst_state, *worst.verbs)} {worst.state}",
        tuple(evidence[:EVIDENCE_LINES]),
        worst.response.action,
        worst.response.paste,
        confidence="high",
        gpus=tuple(gpus),
        title_names_gpus=True,
    )


def about_xid(code: int | None) -> tuple[Severity, str, str]:
    """Return the severity of an Xid, its meaning, and what to do."""
    meaning, response = look_up_xid(code)
    return response.severity, meaning, response.action


def lasting_faults(gpu: Gpu, earlier_ecc_errors: int | None = None) -> Iterator[Fault]:
    """Yield the faults that show in a GPU's present state, as opposed to passing events such as Xid errors.

    `earlier_ecc_errors` is the count of uncorrected ECC errors when gputop began to watch.
    """
    health = gpu.health
    if action := health.recovery_action:
        response = _RESPONSES_TO_DRIVER.get(action, FOLLOW_DRIVER)
        yield Fault(recovery.need_of(action), f"the driver's recovery action is {action}", response, ("needs", "need"))
    elif gpu.status == "lost":
        yield Fault("lost", "the driver answers its calls with errors", MOVE)
    if errors := health.ecc_uncorrected:
        yield _memory_errors(errors, 0 if earlier_ecc_errors is None else errors - earlier_ecc_errors)
    if health.remap_failed:
        yield Fault("out of spare memory", "a bad row of memory could not be replaced", MOVE)
    elif health.remap_pending:
        yield Fault("due for a reset", "a bad row of memory is replaced at the next reset", RESET_LATER)


def _memory_errors(total: int, new: int) -> Fault:
    """Return the fault for uncorrected ECC errors. It is critical only if some came while gputop watched."""
    if new > 0:
        return Fault("reporting memory errors", f"{count(new, 'uncorrected ECC error')} while gputop watched", MOVE)
    evidence = f"{count(total, 'uncorrected ECC error')} since the driver was loaded"
    return Fault("reporting memory errors", evidence, MOVE._replace(severity="warning"))


def _faults(track: GpuTrack, time_s: float) -> Iterator[Fault]:
    """Yield a GPU's faults: those in its last reading, a hung call to its driver, and its recent Xids."""
    yield from lasting_faults(track.gpu, track.hardware.first_ecc_uncorrected)
    silent_s = time_s - track.read_at_s
    host_reports_every_gpu = track.host.status == "ok" and not track.host.may_omit_gpus
    is_overdue = silent_s >= max(SILENT_S, SILENT_READINGS * track.history.interval_s)
    if track.gpu.status == "stale" and host_reports_every_gpu and is_overdue:
        yield Fault("not answering", f"a call to the driver has hung for {duration(silent_s)}", INVESTIGATE)
    last_time_by_code = {code: at_s for at_s, code in track.hardware.xids if time_s - at_s < XID_SHOWN_S}
    for code, at_s in last_time_by_code.items():
        meaning, response = look_up_xid(code)
        evidence = f"Xid {code} at {clock(at_s, track.host.utc_offset_s)}: {meaning}"
        yield Fault(f"reporting Xid {code}", evidence, response)
