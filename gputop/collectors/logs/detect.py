"""Recognise a log's format by its content, and open it."""

from collections.abc import Iterator

from gputop.collectors.logs.dcgm_exporter import DcgmExporter
from gputop.collectors.logs.dcgmi_dmon import DcgmiDmon
from gputop.collectors.logs.gpustat_json import GpustatJson
from gputop.collectors.logs.gpustat_text import GpustatText
from gputop.collectors.logs.lines import Batch, Diagnostics, batches
from gputop.collectors.logs.log import OneHostLog
from gputop.collectors.logs.nvidia_smi_csv import NvidiaSmiCsv
from gputop.collectors.logs.nvidia_smi_dmon import NvidiaSmiDmon
from gputop.collectors.logs.nvidia_smi_query import NvidiaSmiQuery
from gputop.collectors.logs.nvidia_smi_table import NvidiaSmiTable
from gputop.collectors.logs.nvidia_smi_xml import NvidiaSmiXml
from gputop.collectors.logs.other_files import refuse_codecarbon, refuse_other_file, unreadable_error
from gputop.collectors.logs.records import LogFormat
from gputop.collectors.logs.several_hosts import FleetLog
from gputop.collectors.logs.tegrastats import Tegrastats
from gputop.collectors.logs.wandb_exports import WandbCsv, WandbEvents
from gputop.collectors.logs.wandb_file import MAGIC, WandbFile
from gputop.errors import GputopError
from gputop.recording.recording import LogHints, Recording
from gputop.recording.source import HEAD_BYTES, Source

HEAD_LINES = 20_000
_FORMATS: tuple[type[LogFormat], ...] = (
    NvidiaSmiDmon,
    DcgmiDmon,
    DcgmExporter,
    GpustatJson,
    GpustatText,
    Tegrastats,
    WandbEvents,
    WandbCsv,
    NvidiaSmiXml,
    NvidiaSmiQuery,
    NvidiaSmiTable,
)


def open_log(source: Source, hints: LogHints) -> Recording:
    """Open a log in whichever format finds the most readings in it.

    A file can match several formats, because a job's script may print one table before it starts the real log.
    """
    if source.first_bytes().startswith(MAGIC):
        return _with_all_hosts(OneHostLog(WandbFile(source, hints, []), []))
    refuse_other_file(source)
    diagnostics = Diagnostics(source.name)
    head = list(_head(source, diagnostics))
    text = "\n".join(line for batch in head for line in batch.lines)
    if not text.strip():
        raise GputopError("bad-file", " ".join([f"{source.name} is empty.", *diagnostics.notes]))
    refuse_codecarbon(source, text)
    logs, errors = _try_formats(source, hints, head, text)
    if not logs:
        raise unreadable_error(source.name, text, errors[0])
    best = max(reversed(logs), key=lambda log: log.first_sample_count)
    is_only_a_preamble = best.first_sample_count == 1 and not best.covers_most_lines
    if is_only_a_preamble and errors and errors[-1].code in ("needs-columns", "bad-columns"):
        raise errors[-1]  # the real log is a CSV that could not be read
    return _with_all_hosts(best)


def _with_all_hosts(log: OneHostLog) -> Recording:
    """Return a log of several hosts as a fleet, unless the user chose one of them."""
    return FleetLog(log.format) if not log.format.hints.host and log.has_other_hosts() else log


def _try_formats(
    source: Source, hints: LogHints, head: list[Batch], head_text: str
) -> tuple[list[OneHostLog], list[GputopError]]:
    """Open the file in each format that may match. Return the logs that opened, and the errors of the other formats.

    `head` is the file's first lines. CSV is tried last, and is skipped if another format reads the file well.
    """
    logs: list[OneHostLog] = []
    errors: list[GputopError] = []
    matching = [log_format for log_format in _FORMATS if log_format.signature.search(head_text)]
    matching.append(NvidiaSmiCsv)  # it also asks for --columns if a table has no known header
    for log_format in matching:
        another_format_fits = any(log.covers_most_lines and log.first_sample_count > 1 for log in logs)
        if log_format is NvidiaSmiCsv and another_format_fits and not hints.columns:
            continue
        try:
            logs.append(OneHostLog(log_format(source, hints, head), head))
        except GputopError as error:
            if error.code in ("too-large", "mixed-cards", "ambiguous-date"):  # no other format would do better
                raise
            errors.append(error)
    return logs, errors


def _head(source: Source, diagnostics: Diagnostics) -> Iterator[Batch]:
    """Yield the first lines of the file, enough to tell its format, without waiting for more from a pipe."""
    chars = 0
    for batch in batches(source, diagnostics, wait=False):
        is_still_being_written = batch.is_unterminated and source.is_live
        if not is_still_being_written:
            yield batch
        chars += sum(map(len, batch.lines))
        if chars >= HEAD_BYTES / 2 or batch.first + len(batch.lines) > HEAD_LINES:
            return
