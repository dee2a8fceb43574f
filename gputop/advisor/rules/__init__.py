"""The rules, most urgent first. Each sees what those before it found, so that one finding can hold back another."""

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.batch_size import batch_size
from gputop.advisor.rules.gpu_downgrade import gpu_downgrade
from gputop.advisor.rules.gpu_fault import gpu_fault
from gputop.advisor.rules.gpu_upgrade import gpu_upgrade
from gputop.advisor.rules.input_starved import input_starved
from gputop.advisor.rules.memory_pressure import memory_pressure
from gputop.advisor.rules.precision import precision

RULES = (gpu_fault, memory_pressure, input_starved, precision, batch_size, gpu_downgrade, gpu_upgrade)


def advise(seen: Observation) -> dict[str, Advice]:
    """By rule id. A muted finding is not reported, but still holds back what it explains."""
    found: dict[str, Advice] = {}
    for rule in RULES:
        if advice := rule(seen, found):
            found[advice.rule] = advice
    return {rule_id: advice for rule_id, advice in found.items() if rule_id not in seen.config.mute}
