"""Quantized weights are unpacked for every pass to save memory. With memory to spare, that is time wasted."""

from collections.abc import Mapping

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.memory_plan import spend_memory_advice
from gputop.advisor.rules.setting_changes import QUANTIZATION, RULE_OF

RULE = RULE_OF[QUANTIZATION]


def quantization(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Advise training the adapter on unquantized weights if the job fits with them."""
    bits = 8 if observation.settings.value(QUANTIZATION) == "8bit" else 4
    return spend_memory_advice(
        observation,
        earlier,
        QUANTIZATION,
        title=f"Load the model without {bits}-bit quantization",
        what="Quantization",
        action="Do this in a new run: a checkpoint's adapter was trained on the quantized weights.",
    )
