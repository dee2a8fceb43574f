"""Runs the rules that `gputop.rule_list` lists. Each is a function in a file of this folder with the same name."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from importlib import import_module

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.obstacle import obstacle_remark, sizing_obstacle
from gputop.rule_list import RULES, Need

# A rule's function takes the observation, and the advice of the earlier rules by id.
RuleFunction = Callable[[Observation, Mapping[str, Advice]], Advice | None]


def advise(
    observation: Observation, replacements: Mapping[RuleFunction, RuleFunction] | None = None
) -> dict[str, Advice]:
    """Run the rules that apply to the observation, and return the advice to show, by rule id.

    A fleet passes `replacements`: versions of some rules' functions that also look at the job's other hosts.
    Advice that is not shown, because it is muted or about another GPU, still holds back the rules that it explains.
    """
    advice_by_rule = _run_rules(observation, replacements or {})
    if observation.server_log:
        from gputop.advisor.rules.server import advise_server

        advise_server(observation, observation.server_log, advice_by_rule)
    return {rule_id: advice for rule_id, advice in advice_by_rule.items() if _is_shown(advice, observation)}


def _run_rules(observation: Observation, replacements: Mapping[RuleFunction, RuleFunction]) -> dict[str, Advice]:
    """Run the applicable rules in order, and return all of their advice by rule id."""
    advice_by_rule: dict[str, Advice] = {}
    silenced: set[str] = set()
    obstacle, is_load_checked = None, False
    for rule_id in _applicable_rules(frozenset(_unmet_needs(observation))):
        if rule_id in silenced:
            continue
        rule = RULES[rule_id]
        if "steady load" in rule.needs:
            if not is_load_checked:
                obstacle, is_load_checked = sizing_obstacle(rule_id, observation, advice_by_rule), True
            if obstacle:
                if not rule.is_optional:  # nobody needs to be told why a trade-off is not offered
                    advice_by_rule[rule_id] = obstacle_remark(rule_id, observation, obstacle)
                continue
        function = _import_rule(rule_id)
        if advice := replacements.get(function, function)(observation, advice_by_rule):
            advice_by_rule[rule_id] = advice
            if advice.actionable:
                silenced.update(rule.silences)
    return advice_by_rule


def _unmet_needs(observation: Observation) -> Iterator[Need]:
    """Yield the needs that the observation does not meet. A rule that has one of them is skipped."""
    if not observation.tracks:
        yield "gpu"
    if not observation.in_use:
        yield "job"
    if not observation.probe:
        yield "probe"
    yield "no server" if observation.server_log else "server"


@cache
def _applicable_rules(unmet_needs: frozenset[Need]) -> list[str]:
    """Return the ids of the rules that have none of these needs, in the order in which they run."""
    return [rule.id for rule in RULES.values() if unmet_needs.isdisjoint(rule.needs)]


@cache
def _import_rule(rule_id: str) -> RuleFunction:
    """Import a rule's function. This waits for its first use, as the sizing rules load the slow speed estimator."""
    name = rule_id.replace("-", "_")
    function: RuleFunction = getattr(import_module(f"{__name__}.{name}"), name)
    return function


def _is_shown(advice: Advice, observation: Observation) -> bool:
    """Return False for advice that is muted, rests on times that are unknown, or is about another GPU."""
    if advice.rule in observation.config.mute:
        return False
    if observation.origin.interval_unknown and "timestamps" in RULES[advice.rule].needs:
        return False
    # Each GPU of a log is observed alone, but its rules also see the GPUs that may share its job.
    return not advice.gpus or {track.index for track in observation.tracks}.issuperset(advice.gpus)
