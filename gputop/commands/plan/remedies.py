"""Find the changes that would make something fit, when `gputop plan` finds no layout that does."""

from collections.abc import Iterator
from typing import Any

from gputop.commands.plan.request import PlanRequest
from gputop.commands.plan.search import anything_fits
from gputop.commands.plan.search_space import FixedSettings, SearchSpace

SHORTEST_SEQUENCE = 256  # a shorter sequence makes it another task
MOST_GPUS_SUGGESTED = 1024
GPU_FACTORS = (2, 4, 8, 16, 32, 64, 128)
SEQUENCE_DIVISORS = (2, 4, 8, 16)
_LIGHTER_MODES = {"train": ("lora", "qlora"), "lora": ("qlora",)}

Candidates = dict[str, SearchSpace]  # changed search spaces, the mildest first, by how the change is put to the user


def _with_job(space: SearchSpace, **fields: Any) -> SearchSpace:
    """Return the search space with these fields of its job's recipe changed."""
    return space._replace(job=space.job._replace(**fields))


def _more_gpus(space: SearchSpace) -> Candidates:
    """Return the search space with twice as many machines, four times, and so on, each by its text for the user."""
    candidates, gpus_now = {}, space.widths()[-1]
    for factor in GPU_FACTORS:
        if factor * gpus_now <= MOST_GPUS_SUGGESTED:
            change = f"--max-gpus {factor * gpus_now}" if space.rented_sizes else f"{factor} times as many nodes"
            nodes = tuple(node._replace(copies=factor * node.copies) for node in space.nodes)
            candidates[change] = space._replace(nodes=nodes, most_gpus=factor * space.most_gpus)
    return candidates


def _kinds_of_change(request: PlanRequest) -> Iterator[Candidates]:
    """Yield the changes that might make the job fit, one dict for each kind, such as more GPUs or shorter sequences.

    A dict maps each change's text for the user to the changed search space, the mildest first.
    """
    space, job = request.space, request.space.job
    only_gpus_fixed = FixedSettings(gpus=space.fixed.gpus)
    if space.fixed != only_gpus_fixed:
        yield {"the batch, sharding and checkpointing left to the search": space._replace(fixed=only_gpus_fixed)}
    if not space.fixed.gpus:
        yield _more_gpus(space)
    if job.mode == "train" and job.optimizer in ("adam", "adamw"):
        yield {"--optimizer adamw8bit": _with_job(space, optimizer="adamw8bit")}
    lengths = (job.seq_len // divisor for divisor in SEQUENCE_DIVISORS)
    yield {f"--seq-len {length}": _with_job(space, seq_len=length) for length in lengths if length >= SHORTEST_SEQUENCE}
    mixed = request.job.recipe.mixed  # frozen weights stay in 16 bits, unless the user says otherwise
    yield {f"--mode {mode}": _with_job(space, mode=mode, mixed=mixed) for mode in _LIGHTER_MODES.get(job.mode, ())}


def remedies(request: PlanRequest) -> Iterator[str]:
    """Yield the mildest change of each kind that is enough, by itself, to make some layout fit."""
    for candidates in _kinds_of_change(request):
        for change, space in candidates.items():
            if anything_fits(space, request.speed_model):
                yield change
                break
