"""Eager attention writes every score to memory. PyTorch's fused kernel, sdpa, is faster and needs less of it."""

from collections.abc import Mapping

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.obstacle import settings_obstacle, waiting_evidence
from gputop.advisor.rules.setting_changes import (
    ATTENTION,
    FASTER_VALUES,
    costly_settings,
    needs_eager_attention,
    speedup_of,
)
from gputop.advisor.training_model import USUAL_LENGTH

RULE = "attention"


def attention(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Advise fused attention for a job that trains with eager attention, unless its model needs that."""
    settings, setting = observation.settings, observation.settings.get(ATTENTION)
    if setting is None or setting.value != "eager":
        return None
    if needs_eager_attention(observation):
        return Advice(RULE, "info", "Attention is eager, which this model needs", grade="job")
    if ATTENTION not in costly_settings(observation):
        return None
    if obstacle := settings_obstacle(RULE, observation, earlier):
        return obstacle
    evidence = [f"attention is eager ({setting.source})"]
    if not settings.get("seq_len"):
        evidence.append(f"the gain grows with the length of the samples, which is taken to be {USUAL_LENGTH:,} tokens")
    changes = {ATTENTION: FASTER_VALUES[ATTENTION]}
    return Advice(
        RULE,
        "suggestion",
        "Use fused attention (sdpa) in place of eager",
        (*evidence, *waiting_evidence(earlier)),
        "It is part of PyTorch and takes less memory. Keep eager only if your code reads the attention weights.",
        settings.paste(changes),
        confidence="medium" if observation.training_model else "low",
        grade="job",
        suggest=changes,
        effect={"speedup": speedup_of(observation, ATTENTION)},
    )
