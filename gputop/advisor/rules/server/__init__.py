"""The rules for a server whose metrics are read. They keep the ids of the training rules that they stand in for."""

from gputop.advisor.advice import Advice, first_actionable
from gputop.advisor.observation import Observation
from gputop.advisor.rules.hang import hang as gpus_hang
from gputop.advisor.rules.memory_pressure import memory_pressure as gpu_memory
from gputop.advisor.rules.server.cache import cache_precision, cache_pressure
from gputop.advisor.rules.server.card import downgrade, upgrade
from gputop.advisor.rules.server.load import Load
from gputop.advisor.rules.server.progress import progress
from gputop.advisor.rules.server.queue import sequences
from gputop.advisor.serving.log import ServerLog
from gputop.units import duration

ON_TRAFFIC = (cache_pressure, cache_precision, sequences, upgrade, downgrade)


def advise_server(seen: Observation, log: ServerLog, found: dict[str, Advice]) -> None:
    """Adds to what was `found` of its hardware."""
    if log.reason:
        silent = f"{log.name} has not answered for {duration(seen.time_s - log.read_at_s)}"
        stopped = gpus_hang(seen, found) if seen.tracks else None
        found["hang"] = stopped or Advice("hang", "info", silent, (log.reason,), grade="server")
    elif standstill := progress(seen, log):
        found[standstill.rule] = standstill
    else:
        load = Load(seen, log)
        for rule in ON_TRAFFIC:
            if advice := rule(load, found):
                found[advice.rule] = advice
    growth = gpu_memory(seen, found) if seen.tracks and not first_actionable(found, "memory-pressure") else None
    if growth and (growth.actionable or growth.retracts_s):  # memory that is merely full is only preallocated
        found[growth.rule] = growth
