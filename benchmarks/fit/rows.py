"""Read published peaks as models and recipes. A setting that a row does not state gets gputop's default."""

import csv
from pathlib import Path
from typing import NamedTuple

from benchmarks.fit.configs import CONFIGS
from gputop.estimate.memory.margin import ALLOCATOR_SLACK, uncertain_bytes
from gputop.estimate.memory.peak import Memory
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.model import Model, model_from_config
from gputop.units import GIB, MIB

RENAMED = {"adam8bit": "adamw8bit", "flex": "sdpa"}
UNMODELLED = ("compile", "activation_offload", "quant=nf4-dq")  # such rows are scored all the same


class Row(NamedTuple):
    """One published peak of GPU memory, with the job that reached it."""

    suite: str
    label: str
    model: Model
    recipe: Recipe
    measure: str  # "allocated", or a figure that includes reserved memory
    peak_bytes: float  # without the CUDA context, where the source states it

    @property
    def is_plain(self) -> bool:
        """Say whether the row measured allocated memory on one GPU, which is exactly what is predicted."""
        return self.measure == "allocated" and self.recipe.gpus == 1

    def as_measured(self, predicted: Memory) -> float:
        """Return the predicted bytes in the row's own measure, which may include the allocator's slack."""
        if self.measure == "allocated":
            return predicted.peak_bytes
        return predicted.peak_bytes + ALLOCATOR_SLACK * uncertain_bytes(predicted)


def _label(model_id: str, precision: str, recipe: Recipe, stated_settings: list[str]) -> str:
    """Name a run in a few words: its model, mode, precision and batch, and whatever is not usual about it."""
    words = [model_id.partition("/")[2][:22], recipe.mode, precision, f"{recipe.batch}×{recipe.seq_len}"]
    if recipe.optimizer not in ("adamw", "none"):
        words.append(recipe.optimizer)
    if recipe.attention == "eager":
        words.append("eager")
    if recipe.checkpointing:
        words.append("checkpointing")
    if recipe.gpus > 1:
        words.append(f"{recipe.gpus} GPUs")
    words += [name for name in stated_settings if name in ("chunked_loss", "optimizer_in_backward", *UNMODELLED)]
    return " ".join(words)


def _row(cells: dict[str, str]) -> Row:
    """Parse one line of peak_memory.csv."""
    stated = [part for part in cells["other_settings"].split("; ") if not part.startswith("assumed=")]
    settings = dict(part.partition("=")[::2] for part in stated)
    name, batch, gpus = cells["model"], int(cells["batch"]), int(cells["gpus"])
    config = dict(CONFIGS[name])
    if settings.get("head") == "sequence-classification":
        config["architectures"] = [config["architectures"][0].partition("For")[0] + "ForSequenceClassification"]
    model = model_from_config(config, name)
    recipe = Recipe(
        mode=cells["mode"],
        precision=cells["precision"].removeprefix("amp-"),
        mixed=cells["precision"].startswith("amp-"),
        optimizer=RENAMED.get(cells["optimizer"], cells["optimizer"]),
        batch=batch,
        seq_len=int(cells["seq_len_or_image_size"]),
        new_tokens=int(settings.get("new_tokens", 0)),
        checkpointing=cells["checkpointing"] == "yes",
        attention=RENAMED.get(cells["attention"], cells["attention"]),
        accumulation=max(1, int(settings.get("effective_batch", 0)) // (batch * gpus)),
        lora_rank=int(settings.get("lora_r", 8)),
        lora_targets=tuple(settings.get("lora_targets", "q+v").split("+")),
        data=gpus,
        sharding=cells["sharding"].replace("none", "ddp"),
        chunked_loss="chunked_loss" in settings,
        fused_optimizer=settings.get("code") == "torchtune",  # its recipes all ask for it
        optimizer_in_backward="optimizer_in_backward" in settings,
    )
    peak_bytes = float(cells["peak_gib"]) * GIB - int(settings.get("context_mib", 0)) * MIB
    return Row(
        cells["suite"], _label(name, cells["precision"], recipe, stated), model, recipe, cells["measure"], peak_bytes
    )


def read(folder: Path) -> tuple[list[Row], list[str]]:
    """Return the rows of peak_memory.csv, and the reason for each line that was left out."""
    with (folder / "peak_memory.csv").open(newline="", encoding="utf-8") as file:
        lines = list(enumerate(csv.DictReader(file), 2))
    unknown = [
        f"line {number}: no config for {cells['model']}" for number, cells in lines if cells["model"] not in CONFIGS
    ]
    return [_row(cells) for _, cells in lines if cells["model"] in CONFIGS], unknown
