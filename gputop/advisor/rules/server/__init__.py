"""The rules for an inference server whose metrics are read. They use the ids of the training rules they replace."""

from gputop.advisor.advice import Advice, first_actionable
from gputop.advisor.observation import Observation
from gputop.advisor.rules.hang import hang
from gputop.advisor.rules.memory_pressure import memory_pressure
from gputop.advisor.rules.server.cache import cache_precision, cache_pressure
from gputop.advisor.rules.server.card import downgrade, upgrade
from gputop.advisor.rules.server.progress import idle_or_hung
from gputop.advisor.rules.server.queue import sequence_limit
from gputop.advisor.rules.server.window import ServerWindow
from gputop.advisor.serving.log import ServerLog
from gputop.units import duration

TRAFFIC_RULES = (cache_pressure, cache_precision, sequence_limit, upgrade, downgrade)


def advise_server(observation: Observation, log: ServerLog, advice_by_rule: dict[str, Advice]) -> None:
    """Add the advice about an inference server to `advice_by_rule`, which already has that on its hardware.

    Its traffic is judged only if it answers and produces tokens. Growth of its GPU memory is checked in any case.
    """
    if log.reason:
        advice_by_rule["hang"] = _not_answering(observation, log, log.reason, advice_by_rule)
    elif stopped_advice := idle_or_hung(observation, log):
        advice_by_rule[stopped_advice.rule] = stopped_advice
    else:
        window = ServerWindow(observation, log)
        for rule in TRAFFIC_RULES:
            if advice := rule(window, advice_by_rule):
                advice_by_rule[advice.rule] = advice
    if observation.tracks and not first_actionable(advice_by_rule, "memory-pressure"):
        memory_advice = memory_pressure(observation, advice_by_rule)
        # Keep a warning or its withdrawal, but not the remark that memory is full: servers preallocate it.
        if memory_advice and (memory_advice.actionable or memory_advice.retracts_s):
            advice_by_rule[memory_advice.rule] = memory_advice


def _not_answering(observation: Observation, log: ServerLog, reason: str, earlier: dict[str, Advice]) -> Advice:
    """Return the advice for a server whose metrics cannot be read: a hang if its GPUs show one, or else a remark."""
    if observation.tracks and (stopped := hang(observation, earlier)):
        return stopped
    title = f"{log.name} has not answered for {duration(observation.time_s - log.read_at_s)}"
    return Advice("hang", "info", title, (reason,), grade="server")
