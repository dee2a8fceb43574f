"""Recognise a log's format by its content, and open it."""

import re
from collections.abc import Iterator

from gputop.collectors.logs.dcgm_exporter import DcgmExporter
from gputop.collectors.logs.dcgmi_dmon import DcgmiDmon
from gputop.collectors.logs.gpustat_json import GpustatJson
from gputop.collectors.logs.lines import Batch, Diagnostics, batches
from gputop.collectors.logs.log import OneHostLog
from gputop.collectors.logs.nvidia_smi_csv import NvidiaSmiCsv
from gputop.collectors.logs.nvidia_smi_dmon import NvidiaSmiDmon
from gputop.collectors.logs.nvidia_smi_table import NvidiaSmiTable
from gputop.collectors.logs.nvidia_smi_xml import NvidiaSmiXml
from gputop.collectors.logs.records import LogFormat
from gputop.collectors.logs.several_hosts import FleetLog
from gputop.errors import GputopError
from gputop.recording.recording import LogHints, Recording
from gputop.recording.source import HEAD_BYTES, Source

HEAD_LINES = 20_000
_FORMATS: tuple[type[LogFormat], ...] = (
    NvidiaSmiDmon,
    DcgmiDmon,
    DcgmExporter,
    GpustatJson,
    NvidiaSmiXml,
    NvidiaSmiTable,
)
_ADVICE = "Record with `nvidia-smi --query-gpu=timestamp,index,name,utilization.gpu,memory.used --format=csv -l 1`."
_CONTAINERS = {
    rb"PK\x03\x04(?s:.*)(?:xl/|Content_Types|opendocument)|\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV.",
    rb"PK\x03\x04": "a zip archive. Unpack it, or pipe it in: unzip -p FILE | gputop advise -",
    rb"BZh[1-9]": "packed with bzip2. Pipe it in: bzcat FILE | gputop advise -",
    rb"\xfd7zXZ": "packed with xz. Pipe it in: xzcat FILE | gputop advise -",
    rb"\x28\xb5\x2f\xfd": "packed with zstd. Pipe it in: zstdcat FILE | gputop advise -",
    rb"\x1f\x8b": "gzipped twice. Pipe it in: zcat FILE | gputop advise -",
    rb"(?s:.{257})ustar": "a tar archive. Unpack it, and give one of its files.",
    rb"\{\\rtf": "rich text. Save it as plain text.",
}
_KNOWN_UNSUPPORTED = {
    r'"schema": ?"gputop\.snapshot': "a snapshot that was saved in another encoding or layout. Give the original.",
    r'"schema": ?"gputop': "a report of gputop's, which has no readings. `gputop --export FILE` records a snapshot.",
    r"=NVSMI LOG=": "the text of `nvidia-smi -q`. gputop reads its XML: record with `nvidia-smi -q -x -l 1`.",
    r"gpu[ ,]{1,20}pid[ ,]{1,20}type": "from `nvidia-smi pmon`, which lists processes. Record with `nvidia-smi dmon`.",
    r"used_(?:gpu_)?memory": f"from --query-compute-apps, which lists processes and not GPUs. {_ADVICE}",
    r"(?m)^\[\d+\] .{1,80}\|.{1,40}%": "gpustat's text. Record with `gpustat --json`.",
    r"NVIDIA-SMI has failed|Failed to initialize NVML|nvidia-smi: (?:command )?not found|No devices were found"
    r"|is not a valid field": "an error message: nvidia-smi did not run where the log was made.",
}


def open_log(source: Source, hints: LogHints) -> Recording:
    """Open a log in whichever format finds the most readings in it.

    A file can match several formats, because a job's script may print one table before it starts the real log.
    """
    _refuse_archive(source)
    diagnostics = Diagnostics(source.name)
    head = list(_head(source, diagnostics))
    text = "\n".join(line for batch in head for line in batch.lines)
    if not text.strip():
        raise GputopError("bad-file", " ".join([f"{source.name} is empty.", *diagnostics.notes]))
    logs, errors = _try_formats(source, hints, head, text)
    if not logs:
        raise _unreadable_error(source.name, text, errors[0])
    best = max(reversed(logs), key=lambda log: log.first_sample_count)
    is_only_a_preamble = best.first_sample_count == 1 and not best.covers_most_lines
    if is_only_a_preamble and errors and errors[-1].code in ("needs-columns", "bad-columns"):
        raise errors[-1]  # the real log is a CSV that could not be read
    if not hints.host and best.has_other_hosts():
        return FleetLog(best.format)
    return best


def _refuse_archive(source: Source) -> None:
    """Raise an error that says what to do if the file is a spreadsheet, an archive or the like."""
    first_bytes = source.first_bytes()
    for pattern, description in _CONTAINERS.items():
        if re.match(pattern, first_bytes):
            raise GputopError("bad-file", f"{source.name} is {description}")


def _try_formats(
    source: Source, hints: LogHints, head: list[Batch], head_text: str
) -> tuple[list[OneHostLog], list[GputopError]]:
    """Open the file in each format that may match. Return the logs that opened, and the errors of the other formats.

    `head` is the file's first lines. CSV is tried last, and is skipped if another format reads the file well.
    """
    logs: list[OneHostLog] = []
    errors: list[GputopError] = []
    matching = [log_format for log_format in _FORMATS if log_format.signature.search(head_text)]
    matching.append(NvidiaSmiCsv)  # it can also propose --columns for a file with no known header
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


def _unreadable_error(name: str, text: str, first_error: GputopError) -> GputopError:
    """Return the most helpful error for a file that no format could read. `text` is its beginning."""
    if first_error.code in ("unknown-format", "needs-columns"):
        for pattern, description in _KNOWN_UNSUPPORTED.items():
            if re.search(pattern, text):
                return GputopError("bad-file", f"{name} is {description}")
    if first_error.code != "unknown-format":
        return first_error
    return GputopError(
        "bad-file",
        f"{name} is neither a gputop snapshot nor a log of nvidia-smi, DCGM or gpustat. If it has readings in "
        "columns, name them in order, as in --columns timestamp,utilization.gpu,_,memory.used.",
    )
