"""A published peak as a model and a recipe. A row gives what it states, and the rest is gputop's default."""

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
    suite: str
    label: str
    model: Model
    recipe: Recipe
    measure: str
    peak_bytes: float  # without the CUDA context, where the source states it

    @property
    def is_plain(self) -> bool:
        """Allocated memory on one GPU, which is just what is predicted."""
        return self.measure == "allocated" and self.recipe.gpus == 1

    def as_measured(self, predicted: Memory) -> float:
        return predicted.peak_bytes + ALLOCATOR_SLACK * uncertain_bytes(predicted) * (self.measure != "allocated")


def _row(cells: dict[str, str]) -> Row:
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
    words = [name.partition("/")[2][:22], recipe.mode, cells["precision"], f"{batch}×{recipe.seq_len}"]
    words += [recipe.optimizer] * (recipe.optimizer not in ("adamw", "none")) + ["eager"] * (
        recipe.attention == "eager"
    )
    words += ["checkpointing"] * recipe.checkpointing + [f"{gpus} GPUs"] * (gpus > 1)
    words += [each for each in stated if each in ("chunked_loss", "optimizer_in_backward", *UNMODELLED)]
    peak_bytes = float(cells["peak_gib"]) * GIB - int(settings.get("context_mib", 0)) * MIB
    return Row(cells["suite"], " ".join(words), model, recipe, cells["measure"], peak_bytes)


def read(folder: Path) -> tuple[list[Row], list[str]]:
    """The rows, and why any other was left out."""
    with (folder / "peak_memory.csv").open(newline="", encoding="utf-8") as file:
        lines = list(enumerate(csv.DictReader(file), 2))
    unknown = [f"line {at}: no config for {cells['model']}" for at, cells in lines if cells["model"] not in CONFIGS]
    return [_row(cells) for _, cells in lines if cells["model"] in CONFIGS], unknown
