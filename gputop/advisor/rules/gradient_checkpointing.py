"""Gradient checkpointing runs each layer forward twice to save memory. With memory to spare, that is time wasted."""

from collections.abc import Mapping

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.memory_plan import spend_memory_advice
from gputop.advisor.rules.setting_changes import CHECKPOINTING, RULE_OF

RULE = RULE_OF[CHECKPOINTING]


def gradient_checkpointing(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Advise turning off checkpointing if the job fits without it."""
    return spend_memory_advice(
        observation,
        earlier,
        CHECKPOINTING,
        title="Turn off gradient checkpointing",
        what="Checkpointing",
        action="Keep the activations instead of computing them twice. The model learns the same.",
    )
