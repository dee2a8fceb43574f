"""Read the settings of a job that exists only as a command line and some texts."""

from gputop.settings.edits import edits_for
from gputop.settings.resolve import read_settings
from gputop.settings.sources import Invocation

QLORA = """base_model: meta-llama/Llama-3.1-8B
load_in_4bit: true
adapter: qlora
sequence_len: 512
micro_batch_size: 1
gradient_accumulation_steps: 16
bf16: auto
gradient_checkpointing: true
flash_attention: false
"""


def read(command, files=None, **invocation):
    return read_settings("job", Invocation([command.split()], read_file=(files or {}).get, **invocation))


def values(record, names):
    return tuple(map(record.value, names.split()))


def edits(record, **changes):
    """Return the edits as "place: text", or only the text for those on the command line."""
    found = edits_for(record, changes)
    return found and [f"{edit.place}: {edit.text}".removeprefix("command line: ") for edit in found]
