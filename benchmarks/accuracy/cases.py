"""The pairs of runs as questions for `gputop whatif`, each asked with several sets of its flags."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.accuracy.runs import Run, pairs, read
from gputop.estimate.speed import Change, Workload
from gputop.estimate.speed.memory import BITS

# What is hidden from the predictor. "all" is every flag that the first run and the change give a value to.
VIEWS = {
    "all": (),
    "old batch": ("to_batch",),
    "no batch": ("to_batch", "batch"),
    "no family": ("to_batch", "batch", "family"),
    "cards only": ("to_batch", "batch", "family", "precision", "kind"),
    "batch only": ("family", "precision"),
    "load only": ("memory_bytes", "family", "precision", "batch"),
    "no memory": ("memory_bytes",),
    "no readings": ("memory_bytes", "util_pct", "sm_active_pct"),
}
# By task and view: the weight of a pair in the fit. Pairs of cards are many, as they grow with the square of a suite.
WEIGHTS: dict[str, dict[str, float]] = {
    "gpu": {"all": 0.7, "old batch": 0, "no batch": 0.7, "no family": 0.04, "cards only": 0},
    "batch": {"all": 1, "batch only": 0.2},
    "precision": {"all": 1, "old batch": 0.5, "no batch": 0.5, "no family": 0.3},
    "observed gpu": {"all": 1.5, "no memory": 1.5, "load only": 1.5},
    "observed batch": {"all": 1.5, "no memory": 1.5, "load only": 1.5, "no readings": 1},
    "observed precision": {"all": 1, "load only": 1},
    "slice": {"all": 0.1, "load only": 0.1, "no readings": 0.1},
}
SM_WEIGHT = 2  # one small suite has SM activity
FULL_WEIGHT_PAIRS = 8  # a model with more observed pairs than this in a suite counts as their square root


class Case(NamedTuple):
    """One prediction to score: a pair of runs, and the job and the change as the predictor is told them."""

    task: str
    view: str
    old: Run
    new: Run
    work: Workload
    change: Change
    weight: float = 0

    @property
    def speedup(self) -> float:
        """The measured speedup."""
        return self.new.throughput / self.old.throughput

    @property
    def cards(self) -> set[str]:
        return {run.card.id for run in (self.old, self.new) if run.card}


def batch_factor(old: Run, new: Run) -> float | None:
    """Return the new run's batch over the old one's, or None if either is unknown."""
    return new.work.batch / old.work.batch if old.work.batch and new.work.batch else None


def _narrows(old: Run, new: Run) -> bool:
    """Return whether the new run has a lower precision than the old one."""
    before, after = old.work.precision or "", new.work.precision or ""
    return BITS[after] < BITS[before] or (before, after) == ("fp32", "tf32")


def _pairs(folder: Path) -> dict[str, list[tuple[Run, Run]]]:
    """Return the pairs of runs in the folder, by task. A task is the kind of change between the two."""
    crossed, observed = read(folder / "cross_gpu.csv"), read(folder / "observed_runs.csv")
    whole = [row for row in observed if row["sevenths"] == "7"]
    in_fp8 = pairs(read(folder / "llm_training.csv"), "precision", "gpu gpus")
    found = {
        "gpu": pairs(crossed, "gpu", "job_precision"),
        "batch": pairs(read(folder / "batch_sweep.csv"), "batch", "gpu precision"),
        "precision": pairs(crossed, "precision", "gpu") + in_fp8,
        "observed gpu": pairs(whole, "gpu", "precision batch workers"),
        "observed batch": pairs(whole, "batch", "gpu precision workers"),
        "observed precision": pairs(whole, "precision", "gpu batch workers"),
        "slice": [pair for pair in pairs(observed, "sevenths", "gpu batch") if pair[0].row["sevenths"] == "7"],
    }
    for task, both_ways in found.items():
        if task.endswith("gpu"):  # whatif cannot be asked about a card that the catalog lacks
            found[task] = [(old, new) for old, new in both_ways if old.card and new.card]
        elif task.endswith("batch"):
            found[task] = [pair for pair in both_ways if batch_factor(*pair) in (2, 4)]
        elif task.endswith("precision"):
            found[task] = [pair for pair in both_ways if _narrows(*pair)]
    return found


def _case(task: str, view: str, old: Run, new: Run) -> Case:
    """Return the case for a pair of runs, without the facts that the view hides."""
    hidden = VIEWS[view]
    if task.endswith("precision"):
        hidden = tuple(name for name in hidden if name != "precision")
    work = old.work._replace(**{name: None for name in hidden if name != "to_batch"})
    change = Change(
        card=new.card if task.endswith("gpu") else None,
        precision=new.work.precision if work.precision not in (None, new.work.precision) else None,
        batch_factor=None if "to_batch" in hidden else batch_factor(old, new),
        sevenths=int(new.row["sevenths"]) if task == "slice" else None,
    )
    return Case(task, view, old, new, work, change)


def cases(folder: Path) -> Iterator[Case]:
    """Yield a case for each pair of runs in each of its views, with its weight in the fit."""
    for task, found in _pairs(folder).items():
        counts = Counter((old.suite, old.model) for old, _ in found)
        for view, weight in WEIGHTS[task].items():
            for old, new in found:
                if view in ("load only", "no memory") and old.work.load_pct is None:
                    continue
                many = counts[old.suite, old.model] / FULL_WEIGHT_PAIRS if task.startswith("observed") else 1
                # The published inference runs sweep the batch from 1 up, so without it nothing tells them apart.
                unanswerable = task == "precision" and old.work.kind == "infer" and "batch" in VIEWS[view]
                own = weight / max(many, 1) ** 0.5 * (SM_WEIGHT if old.work.sm_active_pct else 1)
                yield _case(task, view, old, new)._replace(weight=0 if unanswerable else own)
