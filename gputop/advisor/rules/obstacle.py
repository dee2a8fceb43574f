"""Why a rule that reads utilization cannot speak, if so."""

from functools import partial

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.session.phases import STABLE


def load_obstacle(rule: str, seen: Observation) -> Advice | None:
    reason = partial(Advice, rule, "info")
    if any(track.gpu.health.recovery_action for track in seen.tracks):
        return reason("Not judged until the GPU has recovered from its fault")
    if any(track.gpu.status != "ok" for track in seen.tracks):
        return reason("A GPU cannot be read", waiting=True)
    if any(track.gpu.health.mig_mode for track in seen.tracks):
        return reason("MIG reports no utilization to judge by")
    if seen.is_shared:
        tenants = max(len(track.tenants) for track in seen.tracks)
        return reason("The GPU is shared, so its load is no single job's", (f"{tenants} jobs are on it",))
    if not any(track.util_pct.count for track in seen.tracks):
        return reason("There is no utilization to judge by")
    if not seen.settled:
        now = {"unknown": "too little seen so far"}.get(seen.phase, "settling" if seen.phase in STABLE else seen.phase)
        return reason(f"Waiting for a stable phase: {now}", waiting=True)
    if seen.util_pct is None:
        return reason("There is no utilization to judge by")
    if any(track.phase.name == "stalled" for track in seen.ranks):
        return reason("Other GPUs are stalled, and may be waiting for this one", waiting=True)
    if seen.may_be_desktop:
        return reason("So little load and memory may be no more than a desktop")
    if seen.server:
        can_tell = seen.server in ("vLLM", "SGLang") and not seen.around.unplaced_server
        action = "For advice on its own settings, give --server-metrics URL." if can_tell else None
        title = f"{seen.server} is a server: its load follows its requests, not these settings"
        return reason(title, action=action)
    return None
