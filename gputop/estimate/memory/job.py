"""A job as the user described it, with the settings that the description leaves open."""

from collections.abc import Iterable
from typing import NamedTuple

from gputop.estimate.memory.recipe import Recipe


class TrainingJob(NamedTuple):
    """A job's settings, in two versions if the user left out a flag that changes the memory, such as --mixed.

    Such a setting is called "open". A Recipe holds one value for every setting.
    """

    recipe: Recipe  # each open setting has the value that takes least memory
    heavier: Recipe | None = None  # each open setting has its other value; None if no setting is open
    uncounted: str | None = None  # a sentence about memory that the job takes, and that no method can count
    needs_precision: bool = False  # the user or the checkpoint chose the precision, so no other can replace it

    @property
    def heaviest(self) -> Recipe:
        """Return the job's settings, with the value that takes more memory for each that the user did not give."""
        return self.heavier or self.recipe

    @property
    def open_settings(self) -> list[str]:
        """Return the names of the settings that the user did not give, and for which two values are considered."""
        return changed_settings(self.recipe, self.heaviest)


def changed_settings(before: Recipe, after: Recipe) -> list[str]:
    """Return the names of the fields whose values differ."""
    return [name for name, old, new in zip(Recipe._fields, before, after) if old != new]


def flags_for(recipe: Recipe, names: Iterable[str]) -> str:
    """Return the command-line flags that give the named settings the values that they have in the recipe."""
    flags = []
    for name in names:
        flag, value = name.replace("_", "-"), getattr(recipe, name)
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags.append(f"--{flag} {value}")
    return " ".join(flags)


def settings_in_words(recipe: Recipe, names: Iterable[str]) -> str:
    """Describe the named settings of a job for the user, as in "bf16 weights and text alone".

    Only "mixed", "precision" and "images" may be named: they are the settings that a user can leave undecided.
    """
    words = {
        "mixed": f"{'fp32' if recipe.mixed else recipe.precision} weights and optimizer state",
        "precision": f"{recipe.precision} weights",
        "images": "an image or a clip in each sample" if recipe.images else "text alone",
    }
    return " and ".join(words[name] for name in names)


def ambiguous_fit_reason(job: TrainingJob) -> str:
    """Return the message for a job that fits or not, depending on settings that the user did not give."""
    lighter, heavier = (
        f"{settings_in_words(recipe, job.open_settings)} ({flags_for(recipe, job.open_settings)})"
        for recipe in (job.recipe, job.heaviest)
    )
    return f"There is room with {lighter}, but not with {heavier}. Say which you use."
