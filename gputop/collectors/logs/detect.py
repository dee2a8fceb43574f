"""Tell a log's format by its content."""

import re
from collections.abc import Iterator

from gputop.collectors.logs.dcgm_exporter import DcgmExporter
from gputop.collectors.logs.dcgmi_dmon import DcgmiDmon
from gputop.collectors.logs.gpustat_json import GpustatJson
from gputop.collectors.logs.lines import Batch, Ledger, batches
from gputop.collectors.logs.log import Log
from gputop.collectors.logs.nvidia_smi_csv import NvidiaSmiCsv
from gputop.collectors.logs.nvidia_smi_dmon import NvidiaSmiDmon
from gputop.collectors.logs.nvidia_smi_table import NvidiaSmiTable
from gputop.collectors.logs.nvidia_smi_xml import NvidiaSmiXml
from gputop.collectors.logs.several_hosts import SeveralHosts
from gputop.collectors.logs.sweeps import Format
from gputop.errors import GputopError
from gputop.recording.recording import LogHints, Recording
from gputop.recording.source import HEAD_BYTES, Source

HEAD_LINES = 20_000
_FORMATS: tuple[type[Format], ...] = (NvidiaSmiDmon, DcgmiDmon, DcgmExporter, GpustatJson, NvidiaSmiXml, NvidiaSmiTable)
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
_NEAR_MISSES = {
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
    """A job's script may print one table or query before it starts the real log, so the most readings win."""
    start = source.first_bytes()
    for pattern, what in _CONTAINERS.items():
        if re.match(pattern, start):
            raise GputopError("bad-file", f"{source.name} is {what}")
    ledger = Ledger(source.name)
    head = list(_head(source, ledger))
    text = "\n".join(line for batch in head for line in batch.lines)
    if not text.strip():
        raise GputopError("bad-file", " ".join([f"{source.name} is empty.", *ledger.notes]))
    logs: list[Log] = []
    errors: list[GputopError] = []
    kinds: list[type[Format]] = [*(each for each in _FORMATS if each.mark.search(text)), NvidiaSmiCsv]
    for kind in kinds:
        if kind is NvidiaSmiCsv and not hints.columns and any(log.is_alone and log.sweeps_surveyed > 1 for log in logs):
            continue
        try:
            logs.append(Log(kind(source, hints, head), head))
        except GputopError as error:
            if error.code in ("too-large", "mixed-cards", "ambiguous-date"):
                raise
            errors.append(error)
    best = max(reversed(logs), key=lambda log: log.sweeps_surveyed, default=None)
    if best is None:
        raise _explanation(source.name, text, errors)
    if best.sweeps_surveyed == 1 and not best.is_alone and errors and errors[-1].code.endswith("-columns"):
        raise errors[-1]
    return SeveralHosts(best.format) if not hints.host and best.has_other_hosts() else best


def _head(source: Source, ledger: Ledger) -> Iterator[Batch]:
    chars = 0
    for batch in batches(source, ledger, wait=False):
        if not (batch.is_open and source.is_live):
            yield batch
        chars += sum(map(len, batch.lines))
        if chars >= HEAD_BYTES / 2 or batch.first + len(batch.lines) > HEAD_LINES:
            return


def _explanation(name: str, text: str, errors: list[GputopError]) -> GputopError:
    if errors[0].code in ("unknown-format", "needs-columns"):
        for pattern, what in _NEAR_MISSES.items():
            if re.search(pattern, text):
                return GputopError("bad-file", f"{name} is {what}")
    if errors[0].code != "unknown-format":
        return errors[0]
    return GputopError(
        "bad-file",
        f"{name} is neither a gputop snapshot nor a log of nvidia-smi, DCGM or gpustat. If it has readings in "
        "columns, name them in order, as in --columns timestamp,utilization.gpu,_,memory.used.",
    )
