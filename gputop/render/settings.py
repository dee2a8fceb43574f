"""The pane with a job's settings, each with its source, and what its model implies for memory and MFU."""

from gputop import units
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.render.job_settings import LABELS, in_words
from gputop.render.lines import Line, cell_count, fit_to_width, section_title, truncate, wrap_beside_label
from gputop.samples.settings import Setting

MIN_COLUMN_WIDTH, COLUMN_GAP = 38, 2
LABEL_WIDTH = 17


def _cell(setting: Setting, width: int) -> Line:
    """Return a setting's name and value, with its source at the right. The source is cut before the value is."""
    label = f" {LABELS[setting.name]}".ljust(LABEL_WIDTH)
    value = truncate(in_words(setting.name, setting.value), width - LABEL_WIDTH)
    room = width - LABEL_WIDTH - cell_count(value)
    # A long path loses its folders first, so that its line number stays.
    whole_source = setting.source if cell_count(setting.source) <= room - 2 else setting.source.rpartition("/")[2]
    source = truncate(whole_source, room - 2).rjust(room) if room > 2 else ""
    return fit_to_width([(label, ""), (value, "bold"), (source, "dim")], width)


def _model_rows(session: Session, job: Job) -> list[tuple[str, str]]:
    """Return a labelled row each for the split of the job's memory and for its MFU, where those are known."""
    if job.steps or not job.settings.get("model"):  # the probe measures both
        return []
    from gputop.advisor.session.model_figures import model_figures  # slow to import

    figures = model_figures(session, job)
    if figures is None:
        return []
    rows = []
    if figures.weights_bytes is not None:
        parts = {
            "weights": figures.weights_bytes,
            "gradients": figures.gradients_bytes,
            "optimizer": figures.optimizer_bytes,
            "rest": figures.other_bytes,
        }
        rows.append(("Memory, GiB", ", ".join(f"{name} ~{units.gib(size)}" for name, size in parts.items())))
    if figures.max_tokens_per_s:
        mfu = f", MFU ~{units.percent(figures.max_mfu_pct)}" if figures.max_mfu_pct else ""
        length = f"if all samples have {job.settings.value('seq_len'):,} tokens"
        rows.append(("Throughput", f"~{units.three_digits(figures.max_tokens_per_s)} tokens/s{mfu}, {length}"))
    return rows


def settings_pane(session: Session, job: Job, width: int) -> list[Line]:
    """Return the job's known settings in as many columns as fit, or no lines if none is known."""
    settings = [setting for setting in job.settings.known if setting.name in LABELS]
    if not settings:
        return []
    lines = [section_title("Settings", width, job.settings.program or "")]
    columns = max((width + COLUMN_GAP) // (MIN_COLUMN_WIDTH + COLUMN_GAP), 1)
    cell_width = (width + COLUMN_GAP) // columns - COLUMN_GAP
    if settings[0].name == "model":  # its name is long, so it gets a line of its own
        lines.append(_cell(settings.pop(0), columns * (cell_width + COLUMN_GAP) - COLUMN_GAP))
    for first in range(0, len(settings), columns):
        cells = [_cell(setting, cell_width) for setting in settings[first : first + columns]]
        lines.append([span for cell in cells for span in ((" " * COLUMN_GAP, ""), *cell)][1:])
    for label, text in _model_rows(session, job):
        lines += wrap_beside_label([(f" {label}".ljust(LABEL_WIDTH), "")], text, width)
    return lines
