"""Say what a file is when it is no log that gputop reads, and what to give instead."""

import re

from gputop.collectors.logs.lines import Diagnostics, batches
from gputop.collectors.logs.rows import splitter
from gputop.errors import GputopError
from gputop.privacy.redact import printable
from gputop.recording.source import Source
from gputop.units import count

_ADVICE = "Record with `nvidia-smi --query-gpu=timestamp,index,name,utilization.gpu,memory.used --format=csv -l 1`."
_CONTAINERS = {
    rb"PK\x03\x04(?s:.*)(?:xl/|Content_Types|opendocument)|\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV.",
    rb"PK\x03\x04": "a zip archive. Unpack it, or pipe it in: unzip -p FILE | gputop advise -",
    rb"BZh[1-9]": "packed with bzip2. Pipe it in: bzcat FILE | gputop advise -",
    rb"\xfd7zXZ": "packed with xz. Pipe it in: xzcat FILE | gputop advise -",
    rb"\x28\xb5\x2f\xfd": "packed with zstd. Pipe it in: zstdcat FILE | gputop advise -",
    rb"\x1f\x8b": "gzipped twice. Pipe it in: zcat FILE | gputop advise -",
    rb"(?s:.{257})ustar": "a tar archive. Unpack it, and give one of its files.",
    rb"(?s:.{24}).{0,8}brain\.Event": f"an event file of TensorBoard's, which has no readings of GPUs. {_ADVICE}",
    rb"(?s:.{0,2000}?)\x1b\[[\d;]*[HJ].{0,40}Every \d+[.,]\d+s|(?s:.{0,200}?)\x1b\[\?1049h": (
        f"a capture of `watch` or of another full-screen program, which redraws only what changes. {_ADVICE}"
    ),
    rb"\{\\rtf": "rich text. Save it as plain text.",
}
_KNOWN_UNSUPPORTED = {
    r'"schema": ?"gputop\.snapshot': "a snapshot that was saved in another encoding or layout. Give the original.",
    r'"schema": ?"gputop': "a report of gputop's, which has no readings. `gputop --export FILE` records a snapshot.",
    r"gpu[ ,]{1,20}pid[ ,]{1,20}type": "from `nvidia-smi pmon`, which lists processes. Record with `nvidia-smi dmon`.",
    r"used_(?:gpu_)?memory": f"from --query-compute-apps, which lists processes and not GPUs. {_ADVICE}",
    r'"_wandb" ?:|(?m:^_wandb:)|"gpu_nvidia"|"startedAt"': "a W&B file with no GPU readings. Give the run's folder.",
    r'"log_history"': f"a Trainer's state, which has no GPU readings. {_ADVICE}",
    r'"traceEvents"|Total Time \(ns\)|"Kernel Name"|Self CPU %': f"a profile, and not a log of GPUs. {_ADVICE}",
    r"(?m)^GPU \d+: .{1,80}\(UUID: |CPU Affinity": f"a list of GPUs or of their links, with no readings. {_ADVICE}",
    r"JobID.{0,200}\b(?:Elapsed|AllocTRES|State)\b": f"Slurm's list of jobs, with no readings over time. {_ADVICE}",
    r"NVIDIA-SMI has failed|Failed to initialize NVML|nvidia-smi: (?:command )?not found|No devices were found"
    r"|is not a valid field": "an error message: nvidia-smi did not run where the log was made.",
}
_HEADER_WITHIN_CHARS = 2000


def refuse_other_file(source: Source) -> None:
    """Raise an error that says what to do if the file is a spreadsheet, an archive, a capture of a screen or such."""
    first_bytes = source.first_bytes()
    for pattern, description in _CONTAINERS.items():
        if re.match(pattern, first_bytes):
            raise GputopError("bad-file", f"{source.name} is {description}")


def refuse_codecarbon(source: Source, head_text: str) -> None:
    """Raise an error that sums up the file if it is codecarbon's, whose rows look like readings and are not."""
    header = re.search(r'(?m)^.*\bemissions"?([,;\t]).*\benergy_consumed\b.*$', head_text[:_HEADER_WITHIN_CHARS])
    if not header:
        return
    split = splitter(header[1])
    headings = [heading.strip() for heading in split(header[0])]
    energy_kwh_by_run: dict[str, float | None] = {}
    models: dict[str, None] = {}
    for batch in batches(source, Diagnostics(source.name), wait=False):
        for cells in map(split, batch.lines):
            if len(cells) == len(headings) and "energy_consumed" not in cells and any(cells):
                row = dict(zip(headings, cells))
                # A run that is flushed has several rows, each with its totals so far.
                run = row.get("run_id") or str(len(energy_kwh_by_run))
                energy_kwh_by_run[run] = _kwh(row.get("gpu_energy", ""))
                models[printable(row.get("gpu_model", ""))[:60]] = None
    facts = [count(len(energy_kwh_by_run), "run")]
    if energies_kwh := list(filter(None, energy_kwh_by_run.values())):
        facts.append(f"{sum(energies_kwh):.3f} kWh of GPU energy")
    facts += list(filter(None, models))[:3]
    problem = f"{source.name} is codecarbon's list of totals ({', '.join(facts)}), and has no readings over time."
    raise GputopError("bad-file", f"{problem} {_ADVICE}")


def _kwh(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def unreadable_error(name: str, text: str, first_error: GputopError) -> GputopError:
    """Return the most helpful error for a file that no format could read. `text` is its beginning."""
    if first_error.code in ("unknown-format", "needs-columns"):
        for pattern, description in _KNOWN_UNSUPPORTED.items():
            if re.search(pattern, text):
                return GputopError("bad-file", f"{name} is {description}")
    if first_error.code != "unknown-format":
        return first_error
    return GputopError(
        "bad-file",
        f"{name} is neither a gputop snapshot nor a log of nvidia-smi, DCGM, gpustat, tegrastats or W&B. A log of your "
        f"own needs a row for each reading, with one plain number in each column and no labels. {_ADVICE}",
    )
