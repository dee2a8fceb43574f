"""A job as the user described it, with what the description leaves open."""

from collections.abc import Iterable
from typing import NamedTuple

from gputop.estimate.memory.recipe import Recipe


class TrainingJob(NamedTuple):
    recipe: Recipe  # each setting that the user left open is at the value that takes least memory
    heavier: Recipe | None = None  # the same with those settings at their other value; None if none is open
    uncounted: str | None = None  # a sentence on memory that the job takes and that no method counts
    needs_precision: bool = False  # the user or the checkpoint chose it, so a GPU that lacks it cannot use another

    @property
    def heaviest(self) -> Recipe:
        return self.heavier or self.recipe

    @property
    def open_settings(self) -> list[str]:
        """Return the names of the fields in which the two recipes differ."""
        return changed_settings(self.recipe, self.heaviest)


def changed_settings(before: Recipe, after: Recipe) -> list[str]:
    return [name for name, old, new in zip(Recipe._fields, before, after) if old != new]


def flags_for(recipe: Recipe, names: Iterable[str]) -> str:
    """Return the flags that give these settings the values that they have in the recipe."""
    flags = []
    for name in names:
        flag, value = name.replace("_", "-"), getattr(recipe, name)
        flags.append(f"--{flag}" if value is True else f"--no-{flag}" if value is False else f"--{flag} {value}")
    return " ".join(flags)


def settings_in_words(recipe: Recipe, names: Iterable[str]) -> str:
    """Describe the values that the recipe gives to settings that were left open."""
    words = {
        "mixed": f"{'fp32' if recipe.mixed else recipe.precision} weights and optimizer state",
        "precision": f"{recipe.precision} weights",
        "images": "an image or a clip in each sample" if recipe.images else "text alone",
    }
    return " and ".join(words[name] for name in names)


def depends_on(job: TrainingJob) -> str:
    """Return a sentence for a job that fits one way and not the other."""
    lighter, heavier = (
        f"{settings_in_words(recipe, job.open_settings)} ({flags_for(recipe, job.open_settings)})"
        for recipe in (job.recipe, job.heaviest)
    )
    return f"There is room with {lighter}, but not with {heavier}. Say which you use."
