"""Padding: tokens that the model computes on only to make a batch's sequences equally long."""

from collections.abc import Mapping

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.estimate.ranges import up_to
from gputop.units import percent

RULE = "padding"
LEAST_SHARE = 0.25  # of the tokens. Less is usual in batches of random lengths, and not worth changing the data for
FIXED_LENGTH_SHARE = 0.5  # of the padding: if this much lies beyond a batch's longest sequence, the length is fixed
MAX_SPEEDUP = 4  # beyond this the batches get so small that launching kernels becomes the limit


def padding(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Report a training job whose attention masks, as gputop's probe in the job counted them, are much padding."""
    if observation.step is None or observation.probe is None or observation.probe.workload != "train":
        return None
    counts = [rank.counts for rank in observation.probed_ranks]
    tokens = sum(count.mask_tokens or 0 for count in counts)
    padding_tokens = sum(count.padding_tokens or 0 for count in counts)
    excess_tokens = sum(count.excess_padding_tokens or 0 for count in counts)
    if not tokens or padding_tokens < LEAST_SHARE * tokens:
        return None
    share = percent(100 * padding_tokens / tokens)
    evidence = [f"padding is {share} of the {tokens:,} tokens whose attention masks were counted"]
    if excess_tokens >= FIXED_LENGTH_SHARE * padding_tokens:
        cause, title, saved_tokens = "fixed-length", "Pad each batch only to its longest sequence", excess_tokens
        action = "Tokenize without padding, and let the collator pad each batch."
        paste = "DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)"
        evidence.append(f"{percent(100 * excess_tokens / tokens)} lie beyond the longest sequence of their batch")
    else:
        cause, title, saved_tokens = "mixed-lengths", "Batch sequences of like length", padding_tokens
        action, paste = "Group the samples by length, or pack several into each sequence.", None
    return Advice(
        RULE,
        "suggestion",
        f"{title}: {share} of the tokens are padding",
        tuple(evidence),
        action,
        paste,
        confidence="medium",
        grade="probe",
        suggest={"cause": cause},
        effect={"speedup": up_to(tokens / max(tokens - saved_tokens, tokens / MAX_SPEEDUP))},
    )
