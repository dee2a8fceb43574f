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
    """Run the rules that apply to the observed job or GPU, and return the advice to show, by rule id.

    A fleet passes `replacements`: versions of some rules' functions that also look at the job's other hosts. Advice
    that is muted or about another GPU is dropped only at the end, so that later rules still take account of it.
    """
    advice_by_rule = _run_rules(observation, replacements or {})
    if observation.server_log:
        from gputop.advisor.rules.server import advise_server

        advise_server(observation, observation.server_log, advice_by_rule)
    return {rule_id: advice for rule_id, advice in advice_by_rule.items() if _is_shown(advice, observation)}


def _run_rules(observation: Observation, replacements: Mapping[RuleFunction, RuleFunction]) -> dict[str, Advice]:
    """Run the applicable rules in order, and return all of their advice by rule id.

    Advice to act on skips the later rules that its rule `silences`. The rules that need a steady load share one check
    for it. If that finds an obstacle, they report the obstacle instead of running.
    """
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
                if not rule.is_optional:  # optional advice is left out without an explanation
                    advice_by_rule[rule_id] = obstacle_remark(rule_id, observation, obstacle)
                continue
        function = _import_rule(rule_id)
        if advice := replacements.get(function, function)(observation, advice_by_rule):
            advice_by_rule[rule_id] = advice
            if advice.actionable:
                silenced.update(rule.silences, advice.silences)
    return advice_by_rule


def _unmet_needs(observation: Observation) -> Iterator[Need]:
    """Yield the preconditions of rules that the observation does not meet. A rule that lists one is skipped.

    "probe" is gputop's probe inside the job. Some rules need an inference "server", and others need "no server".
    """
    if not observation.tracks:
        yield "gpu"
    if not observation.in_use:
        yield "job"
    if not (observation.job and observation.job.ended_s is not None):
        yield "ended job"
    if not observation.probe:
        yield "probe"
    if not observation.settings.has_costly_setting:
        yield "costly setting"
    yield "no server" if observation.server_log else "server"


@cache
def _applicable_rules(unmet_needs: frozenset[Need]) -> list[str]:
    """Return the ids of the rules that have none of these needs, in the order in which they run."""
    if "ended job" not in unmet_needs:
        return [rule.id for rule in RULES.values() if "ended job" in rule.needs]
    return [rule.id for rule in RULES.values() if unmet_needs.isdisjoint(rule.needs)]


@cache
def _import_rule(rule_id: str) -> RuleFunction:
    """Import a rule's function on its first use, because some rules load the speed estimator, which takes time."""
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
