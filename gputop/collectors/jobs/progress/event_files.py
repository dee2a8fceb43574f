"""Read the steps in the binary files of TensorBoard and of Weights & Biases.

Both are streams of protocol buffers. The few fields that matter are matched as bytes, because that can begin anywhere
in a file and needs neither library.
"""

import math
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

# An event: its time, its step unless that is 0, and a summary whose first value has a tag.
_TENSORBOARD_EVENT = re.compile(
    rb"\0{5}.{4}\x09(.{8})\x10([\x80-\xff]{0,6}[\0-\x7f])\x2a[\x80-\xff]?.\x0a[\x80-\xff]?.\x0a([\x01-\x7f])", re.DOTALL
)
_FLOAT_FIELD = b"\x15"
# An item of a run's history: its key, and a number as JSON.
_WANDB_ITEM = re.compile(rb"[\x0a\x12].([\w/. -]{1,60})\x82\x01(.)([-+.\deE]{1,30}|NaN|\"NaN\"|-?Infinity)", re.DOTALL)
_WANDB_RECORD_END = re.compile(rb"\x12[\x02-\x08]\x08[\x80-\xff]{0,6}[\0-\x7f]")  # the record's own step
WANDB_STEP_KEYS = ("train/global_step", "trainer/global_step", "global_step", "iter", "step", "_step")
_TRAINING_LOSS = re.compile(r"(?i)(?:train(?:ing)?[/_ ]|total_|lm )?loss(?:_step|/train)?")
_NOT_PER_STEP = re.compile(r"(?i)eval|val|test|epoch|hp_metric")


class LoggedStep(NamedTuple):
    """One step at which a job logged a value."""

    name: str  # of the counter: TensorBoard's tag, or W&B's key for the step
    time_s: float
    step: int
    loss: float | None


def tensorboard_steps(data: bytes) -> Iterator[LoggedStep]:
    """Yield the training steps in a part of an event file."""
    for event in _TENSORBOARD_EVENT.finditer(data):
        tag_end = event.end() + event[3][0]
        tag, value = data[event.end() : tag_end].decode(errors="replace"), data[tag_end : tag_end + 5]
        if len(value) < 5 or _NOT_PER_STEP.search(tag):
            continue
        is_loss = value.startswith(_FLOAT_FIELD) and _TRAINING_LOSS.fullmatch(tag)
        step = sum((byte & 0x7F) << 7 * position for position, byte in enumerate(event[2]))
        (time_s,) = struct.unpack("<d", event[1])
        yield LoggedStep(tag, time_s, step, struct.unpack("<f", value[1:])[0] if is_loss else None)


def wandb_steps(data: bytes) -> Iterator[LoggedStep]:
    """Yield the training steps in a part of a .wandb file."""
    for record in _WANDB_RECORD_END.split(data)[:-1]:
        values = dict(_wandb_numbers(record))
        name = next((key for key in WANDB_STEP_KEYS if key in values), None)
        if name and "_timestamp" in values and math.isfinite(values[name]):
            loss = next((value for key, value in values.items() if _TRAINING_LOSS.fullmatch(key)), None)
            yield LoggedStep(name, values["_timestamp"], int(values[name]), loss)


def _wandb_numbers(record: bytes) -> Iterator[tuple[str, float]]:
    """Yield the keys and values of the numbers in a record. One that a block's header cuts in two is left out."""
    for key, length, text in _WANDB_ITEM.findall(record):
        if len(text) >= length[0]:
            try:
                yield key.decode(), float(text[: length[0]].strip(b'"'))
            except ValueError:
                continue
