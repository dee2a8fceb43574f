"""Published runs, and the pairs of them that differ in one setting."""

import csv
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from gputop.catalog import Card, Catalog
from gputop.estimate.speed import Workload
from gputop.units import MIB

CARDS = Catalog().cards
Row = dict[str, str]
# observed_runs.csv has no column for the family, which a user would know. The rest of its models are CNNs.
FAMILY_BY_NAME = {
    "transformer": "bert|vit_|^vit|transformer|t5|reformer|gpt|mpt|distiluse|paraphrase|focalnet",
    "speech": "whisper|wav2vec",
    "recommender": "neumf",
    "other": "lstm",
}
# Names of one design, which are held out together
SAME_MODEL = {
    "albert|distiluse|paraphrase": "bert",
    "transformerxl": "transformerxl",
    "mobilenet": "mobilenet",
    "resnext|se-resnext|wide_resnet": "resnet",
    "regnet": "regnet",
    "neumf": "ncf",
    "vision_transformer|deit|beit|eva": "vit",
    "tf_efficientnet": "efficientnet",
}
# These suites ran one 32-bit job as TF32 from Ampere on, and as fp32 before.
JOINS_32_BITS = ("lambda", "nvidia")


class Run(NamedTuple):
    """One published measurement of a workload on a GPU."""

    suite: str
    workload: str  # without its batch, in any suite
    model: str
    card: Card | None
    work: Workload
    throughput: float
    row: Row


def _number(rows: list[Row], column: str) -> float | None:
    """Return the median of a column over the rows that have it, or None."""
    values = [float(row[column]) for row in rows if row.get(column)]
    return statistics.median(values) if values else None


def _run(repeats: list[Row]) -> Run:
    """Return one run from the rows that repeat it, with the median of their figures."""
    row, name = repeats[0], repeats[0]["workload"].lower()
    model = next((model for names, model in SAME_MODEL.items() if re.match(names, name)), re.split("[^a-z]", name)[0])
    named = next((family for family, names in FAMILY_BY_NAME.items() if re.search(names, name)), "cnn")
    batch, memory_mib = _number(repeats, "batch"), _number(repeats, "memory_used_mib")
    work = Workload(
        kind=row.get("kind"),
        family=row.get("family") or named,
        precision=row.get("precision") or None,
        batch=round(batch) if batch else None,
        util_pct=_number(repeats, "util_pct"),
        sm_active_pct=_number(repeats, "sm_active_pct"),
        power_w=_number(repeats, "avg_power_w"),
        memory_bytes=memory_mib and memory_mib * MIB,
    )
    suite = re.sub("^(timm|mig|milabench).*", r"\1", row["suite"])
    workload = re.sub(r"-b\d+$", "", name)
    return Run(suite, workload, model, CARDS.get(row["gpu"]), work, _number(repeats, "throughput") or 0, row)


def read(path: Path) -> list[Row]:
    """Return the rows of a CSV file in one common form, without those that it marks as suspect."""
    with path.open() as file:
        rows = [row for row in csv.DictReader(file) if not row.get("note", "").startswith("suspect")]
    for row in rows:
        row["sevenths"] = "7"
        if mig := re.fullmatch(r"(mig-a100-(\d+gb))-(\d)g", row["suite"]):  # the board is unnamed: take the SXM
            row.update(suite=mig[1], gpu=f"a100-sxm4-{mig[2]}", sevenths=mig[3])
        if "model" in row:  # llm_training.csv
            row.update(workload=f"{row['model']}-{row['seq_len']}", kind="train", throughput=row["tokens_per_s"])
        joined = row["suite"].startswith(JOINS_32_BITS) and row["precision"] == "tf32"
        row["job_precision"] = "fp32" if joined else row.get("precision", "")
    return rows


def series(rows: Iterable[Row], varied: str, fixed: str) -> Iterator[list[Run]]:
    """Yield each set of runs of one workload that agree in the `fixed` columns and differ in the `varied` one."""
    groups: dict[tuple[str, ...], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row[varied]:
            groups[tuple(row.get(key, "") for key in f"suite workload kind {fixed}".split())][row[varied]].append(row)
    for group in groups.values():
        yield [_run(repeats) for repeats in group.values()]


def pairs(rows: Iterable[Row], varied: str, fixed: str) -> list[tuple[Run, Run]]:
    """Return every pair of runs within each `series`, in both directions."""
    return [pair for runs in series(rows, varied, fixed) for pair in permutations(runs, 2)]
