"""Score the predicted gains from turning off checkpointing, eager attention and 4-bit weights, on published pairs.

The memory that is predicted for such a change is scored too.

    python -m benchmarks.setting_gains FOLDER

FOLDER has finetune.csv. The other pairs are below, each with its source. Few are published, so none is held out.
"""

import argparse
import csv
from itertools import permutations
from pathlib import Path

from benchmarks.accuracy.scores import percentile
from benchmarks.fit.configs import CONFIGS
from benchmarks.tables import print_header, print_row
from gputop.advisor.session.settings import Settings
from gputop.advisor.training_model import TrainingModel, possible_recipes
from gputop.catalog import Catalog
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.running_job import RecipeChange, memory_after
from gputop.estimate.models.config import shape_of
from gputop.estimate.models.model import open_model
from gputop.estimate.ranges import Estimate
from gputop.estimate.training.speedup import (
    speedup_with_fused_attention,
    speedup_without_checkpointing,
    speedup_without_quantization,
)
from gputop.settings.resolve import settings_in
from gputop.units import GIB

Pair = tuple[Estimate, float]  # the predicted speedup, and the published one
_SIZES = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
PYTHIA_410M = {"model_type": "gpt_neox", "vocab_size": 50304, "intermediate_size": 4096, **_SIZES}
OPT_350M = {"model_type": "opt", "vocab_size": 50272, "ffn_dim": 4096, **_SIZES}
# The speedup of sdpa over eager attention in percent, by batch and length, forward and backward in fp16. They are from
# Hugging Face's transformers (Apache-2.0), docs/source/en/model_doc/gpt_neox.md and opt.md.
PYTHIA_SPEEDUPS_PCT = {
    1: {128: 29, 256: 23, 512: 46, 1024: 87, 2048: 177},
    2: {128: 15, 256: 22, 512: 50, 1024: 90},
    4: {128: 12, 256: 28, 512: 47},
}
OPT_SPEEDUPS_PCT = {
    1: {128: 26, 256: 24, 512: 25, 1024: 65, 2048: 484},
    2: {128: 20, 256: 24, 512: 21, 1024: 226, 2048: 594},
    4: {128: 22, 256: 18, 512: 84, 1024: 319},
    8: {128: 18, 256: 33, 512: 155, 1024: 331},
}
# Tokens a second without and with checkpointing, and for LoRA and QLoRA, on Llama 3.2 3B with 2 samples of 4,096
# tokens. They are from the README of PyTorch's torchtune (BSD-3-Clause).
TORCHTUNE_CHECKPOINTING, TORCHTUNE_4_BITS = 9174 / 7210, 8210 / 8035
# Minutes for QLoRA and for LoRA on four models, from LitGPT's tutorials/resource-tables.md (Apache-2.0). Each pass has
# one Alpaca sample, whose length is assumed.
LITGPT_4_BITS, ALPACA_TOKENS = (1.77 / 1.62, 1.82 / 1.24, 3.68 / 2.36, 6.38 / 3.19), 200


def attention_pairs(catalog: Catalog) -> list[Pair]:
    """Return the pairs of eager and fused attention. A desktop 3080 Ti stands in for the laptop's that was used."""
    pairs = []
    for config, gpu, table in ((PYTHIA_410M, "3080 ti", PYTHIA_SPEEDUPS_PCT), (OPT_350M, "l40s", OPT_SPEEDUPS_PCT)):
        shape, card = shape_of(config, ""), catalog.one(gpu)
        for batch, speedups_pct in table.items():
            for seq_len, speedup_pct in speedups_pct.items():
                recipe = Recipe(precision="fp16", optimizer="none", batch=batch, seq_len=seq_len, attention="eager")
                pairs.append((speedup_with_fused_attention(shape, card, recipe), 1 + speedup_pct / 100))
    return pairs


def checkpointing_pairs(catalog: Catalog) -> list[Pair]:
    """Return the one pair that differs in checkpointing alone."""
    shape, recipe = shape_of(CONFIGS["meta-llama/Llama-3.2-3B"], ""), Recipe(batch=2, seq_len=4096, checkpointing=True)
    return [(speedup_without_checkpointing(shape, catalog.one("a100-sxm4-80gb"), recipe), TORCHTUNE_CHECKPOINTING)]


def quantization_pairs(folder: Path) -> list[Pair]:
    """Return the pairs of LoRA and QLoRA: those above, and the runs in finetune.csv that differ in nothing else."""
    with (folder / "finetune.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["tokens_per_s"]]
    same_job = ("suite", "model", "gpu", "gpus", "batch", "seq_len")
    lora_rates = {tuple(map(row.get, same_job)): float(row["tokens_per_s"]) for row in rows if row["mode"] == "lora"}
    pairs = [(speedup_without_quantization(ALPACA_TOKENS), speedup) for speedup in LITGPT_4_BITS]
    pairs.append((speedup_without_quantization(2 * 4096), TORCHTUNE_4_BITS))
    for row in rows:
        if row["mode"] == "qlora" and (lora_rate := lora_rates.get(tuple(map(row.get, same_job)))):
            predicted = speedup_without_quantization(int(row["batch"]) * int(row["seq_len"]))
            pairs.append((predicted, lora_rate / float(row["tokens_per_s"])))
    return pairs


def memory_pairs(folder: Path) -> list[Pair]:
    """Return the predicted and published GiB of each run in finetune.csv, given its twin with less memory.

    The twin has a smaller batch, or 4-bit weights. Only the settings that a command line would show are given.
    """
    with (folder / "finetune.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["device_gib"]]
    pairs = []
    for before, after in permutations(rows, 2):
        is_same_job = all(before[key] == after[key] for key in ("suite", "model", "gpus", "seq_len", "note"))
        raises_batch = before["mode"] == after["mode"] and int(before["batch"]) < int(after["batch"])
        drops_4_bits = (before["mode"], after["mode"]) == ("qlora", "lora") and before["batch"] == after["batch"]
        if is_same_job and (raises_batch or drops_4_bits):
            pairs.append((_predict_gib(folder, before, after), float(after["device_gib"])))
    return pairs


def _predict_gib(folder: Path, before: dict[str, str], after: dict[str, str]) -> Estimate:
    """Predict the memory of the run `after` from the settings and the measured memory of the run `before`."""
    shape = open_model(str(folder / "configs" / before["model"])).shape
    assert shape
    flags = {"train": "", "lora": "--use_peft", "qlora": "--use_peft --load_in_4bit"}[before["mode"]]
    flags += " --fsdp full_shard" if before["gpus"] != "1" else ""
    command = f"python sft.py {flags} --per_device_train_batch_size {before['batch']} --bf16 --gradient_checkpointing"
    recipes = possible_recipes(Settings(settings_in(command)), shape, ranks=int(before["gpus"]))
    measured_bytes = float(before["device_gib"]) * GIB
    possible = TrainingModel((shape,), recipes, int(before["seq_len"])).candidates(measured_bytes)
    factor = int(after["batch"]) / int(before["batch"])
    change = RecipeChange(drops_quantization=before["mode"] != after["mode"], loads_16_bits=True, batch_factor=factor)
    return Estimate(*(size / GIB for size in memory_after(possible, measured_bytes, change)))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.setting_gains", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    folder, catalog = parser.parse_args().folder, Catalog()
    print_header("Change", "Pairs", "Published speedups", "Median error", "Worst error", "In range")
    for name, pairs in (
        ("No checkpointing", checkpointing_pairs(catalog)),
        ("Fused attention", attention_pairs(catalog)),
        ("16-bit weights for LoRA", quantization_pairs(folder)),
    ):
        errors = [abs(predicted.value / published - 1) for predicted, published in pairs]
        in_range = sum(predicted.low <= published <= predicted.high for predicted, published in pairs)
        speedups = sorted({f"{extreme(published for _, published in pairs):.2f}" for extreme in (min, max)})
        print_row(
            name, len(pairs), " to ".join(speedups), f"{percentile(errors, 50):.0%}", f"{max(errors):.0%}", in_range
        )
    pairs = memory_pairs(folder)
    errors = [abs(predicted.value / published - 1) for predicted, published in pairs]
    over_bound = sum(published > predicted.high for predicted, published in pairs)
    print_header("Memory after a change", "Pairs", "Median error", "Worst error", "Over the safe bound")
    print_row(
        "A larger batch, or 16-bit weights",
        len(pairs),
        f"{percentile(errors, 50):.0%}",
        f"{max(errors):.0%}",
        over_bound,
    )


if __name__ == "__main__":
    main()
