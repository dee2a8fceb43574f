"""Pick out the entries that are settings, and give each its meaning."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gputop.samples.settings import Value
from gputop.settings.entry import Entry
from gputop.settings.spellings import Spelling, meaning_of, spelling_of


class Reading(NamedTuple):
    """An entry that is one of the settings, with its meaning."""

    entry: Entry
    setting: str
    value: Value | None
    vocabulary: str
    layer: int  # the position of its source in the order of precedence, from 0

    @property
    def leaf(self) -> str:
        """The last part of its key: "batch_size" for "data.batch_size"."""
        return self.entry.key.rpartition(".")[2]


Readings = defaultdict[str, list[Reading]]  # by the name of the setting, in order of precedence


def readings_of(layers: Sequence[Sequence[Entry]], spellings: Mapping[str, Spelling | None]) -> Readings:
    """Return the readings of each setting. Of several entries with one key, only the one that counts is read."""
    entries: dict[str, Entry] = {}
    layer_of: dict[str, int] = {}
    for position, layer in enumerate(layers):
        for key, entry in {entry.key: entry for entry in layer}.items():  # in one source, the last counts
            if key not in entries:
                entries[key], layer_of[key] = entry, position
            elif entries[key].place is None:  # W&B shows a value, but only the program's own option changes it
                entries[key] = entries[key]._replace(place=entry.place, form=entry.form)
    readings: Readings = defaultdict(list)
    for key, entry in entries.items():
        if spelling := spelling_of(key, spellings):
            reference = re.fullmatch(r"\$\{([\w.]+)\}", entry.word or "")  # OmegaConf's way to repeat another key
            if reference and reference[1] in entries:
                entry = entry._replace(text=entries[reference[1]].text)
            value, vocabulary = meaning_of(entry, spelling)
            readings[spelling.setting].append(Reading(entry, spelling.setting, value, vocabulary, layer_of[key]))
    return readings


def deciding(readings: Iterable[Reading]) -> list[Reading]:
    """Return the readings with a value from the first source that has any. They may disagree."""
    with_value = [reading for reading in readings if reading.value is not None]
    found = [reading for reading in with_value if reading.layer == with_value[0].layer]
    values = {reading.value for reading in found}
    if "fp8" in values:  # only some layers compute in fp8, so it comes with another precision for the rest
        return [reading for reading in found if reading.value == "fp8"]
    if "fp32" in values and len(values) > 1:  # autocast leaves the weights in fp32
        return [reading for reading in found if reading.value != "fp32"]
    return found
