"""A GPU that works without a break, but so lightly that its readings say nothing of a batch size or another GPU."""

from collections.abc import Mapping

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.cost import describe_cost
from gputop.advisor.rules.obstacle import BARELY_USED_IN_LOG_PCT, BARELY_USED_PCT, load_obstacle
from gputop.advisor.session.activity import IDLE_PCT
from gputop.rule_list import RULES
from gputop.units import GIB, percent

RULE = "barely-used"
LEAST_S = 180  # a start-up, such as the loading of a model, can be this light for a while
LEAST_BYTES = GIB  # less may be a desktop, or a small tool beside the real work


def barely_used(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Report a GPU that has run at a few percent for minutes, unless an earlier rule has found out why."""
    if observation.window_s < LEAST_S or (observation.memory_peak_bytes or 0) < LEAST_BYTES:
        return None
    util_pct = observation.util_pct or 0
    if not IDLE_PCT < util_pct < (BARELY_USED_PCT if observation.job else BARELY_USED_IN_LOG_PCT):
        return None
    is_explained = any(advice.actionable and RULES[rule_id].holds_sizing for rule_id, advice in earlier.items())
    if is_explained or load_obstacle(RULE, observation) or any(track.codes_video for track in observation.tracks):
        return None
    if observation.gaps or observation.may_serve:  # a server's load follows its requests
        return None
    state = f"is barely used: {percent(util_pct)} utilization"
    return Advice(
        RULE,
        "suggestion",
        f"The GPU {state}",
        (observation.load_summary, describe_cost(observation, observation.working, observation.window_s)),
        "The host sets the pace, as when an LLM decodes one request at a time. Batch the work, or put several such "
        "jobs on one GPU. `gputop run` shows where the time goes.",
        confidence="medium",
        title_after_gpus=state,
    )
