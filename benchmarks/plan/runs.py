"""Read published training runs, and turn each into the layout that `gputop plan` would be asked about."""

import csv
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from benchmarks.accuracy.runs import CARDS, Run, read, series
from gputop.commands.plan.layout import Layout, usual_node
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.shape import Shape

# Layers, width and heads. The file's parameter counts check the first two.
MPT = {
    "mpt-125m": (12, 768, 12),
    "mpt-350m": (24, 1024, 16),
    "mpt-760m": (24, 1536, 12),
    "mpt-1b": (24, 2048, 16),
    "mpt-3b": (32, 2560, 20),
    "mpt-7b": (32, 4096, 32),
    "mpt-13b": (40, 5120, 40),
    "mpt-30b": (48, 7168, 56),
    "mpt-70b": (80, 8192, 64),
}
MPT_VOCABULARY = 50368
SHARDINGS = {"full_shard": "zero3", "shard_grad_op": "zero2"}
BERT = {
    "bert_base_squad": Shape("bert", 109_000_000, 12, 768, 12, 12, 64, 3072, 30522, False, causal=False, labels=2),
    "bert_large_squad": Shape("bert", 335_000_000, 24, 1024, 16, 16, 64, 4096, 30522, False, causal=False, labels=2),
}
SQUAD_TOKENS = 384
HALVED_WEIGHTS = ("bert", "gnmt", "transformerxl")  # taken to use Apex's O2, whose gradients are 16-bit too
# Millions of parameters, and how many of the file's units a sample has. The lengths of Transformer-XL and WaveGlow are
# from Lambda's scripts; the rest are model-labelled, and for GNMT and Tacotron 2 are typical lengths.
WORKLOADS = {
    "bert_base": (109, 1),
    "bert_large": (335, 1),
    "gnmt": (160, 50),
    "maskrcnn": (44, 1),
    "ncf": (31, 1),
    "nnunet": (31, 1),
    "resnet50": (26, 1),
    "ssd": (23, 1),
    "tacotron2": (28, 560),
    "transformerxl-?base": (192, 192),
    "transformerxl-?large": (285, 256),
    "waveglow": (268, 8000),
}


class TransformerRun(NamedTuple):
    """A published run of a transformer whose dimensions are known."""

    shape: Shape
    layout: Layout
    tokens_per_s: float
    series: str = ""  # runs of one program

    @property
    def card(self) -> str:
        return self.layout.nodes[0].card.id


class MultiGpuRun(NamedTuple):
    """A published run on several GPUs, with the time of a step of the same job on one GPU."""

    model: str
    parameters: float
    layout: Layout
    one_gpu_step_s: float
    speedup: float

    @property
    def card(self) -> str:
        return self.layout.nodes[0].card.id


def _rented_layout(card_id: str, recipe: Recipe, layers: int) -> Layout:
    """Return a layout without a pipeline, on the machines in which this card is usually rented."""
    return Layout(recipe, (usual_node(CARDS[card_id], recipe.gpus),), (layers,))


def llm_runs(folder: Path) -> list[TransformerRun]:
    """Return the runs of MPT models in llm_training.csv."""
    results = []
    for row in read(folder / "llm_training.csv"):
        (layers, hidden, heads), parameters, tokens = MPT[row["model"]], int(row["params"]), int(row["seq_len"])
        dimensions = layers, hidden, heads, heads, hidden // heads, 4 * hidden, MPT_VOCABULARY
        shape = Shape(row["model"], parameters, *dimensions, gated=False, tied=True, rms_norm=False, activation="gelu")
        assert abs((layers * shape.layer_parameters + (MPT_VOCABULARY + tokens) * hidden) / parameters - 1) < 0.01
        recipe = Recipe(
            precision=row["precision"],
            batch=int(row["micro_batch"]),
            seq_len=tokens,
            checkpointing=row["activation_checkpointing"] == "true",
            accumulation=int(row["grad_accum"]),
            data=int(row["gpus"]),
            sharding=SHARDINGS[row["sharding"]],
        )
        series_name = f"{row['model']} {row['gpu']} {row['precision']}"
        results.append(
            TransformerRun(shape, _rented_layout(row["gpu"], recipe, layers), float(row["tokens_per_s"]), series_name)
        )
    return results


def _recipe_of(run: Run) -> Recipe:
    """Return the recipe of a row of multi_gpu.csv. Its fp16 means autocast, except for HALVED_WEIGHTS."""
    precision, batch = run.row["precision"], run.work.batch or 0
    mixed = precision == "fp16" and run.model not in HALVED_WEIGHTS
    return Recipe(precision=precision, mixed=mixed, batch=batch, data=int(run.row["gpus"]))


def bert_runs(folder: Path) -> list[TransformerRun]:
    """Return the runs of BERT on one GPU. It is the only transformer that was trained on many kinds of card."""
    rows = [row for row in read(folder / "multi_gpu.csv") if row["workload"] in BERT and row["gpus"] == "1"]
    results = []
    for runs in series(rows, "gpu", "job_precision"):
        for run in (run for run in runs if run.card and run.work.batch):
            shape, recipe = BERT[run.workload], _recipe_of(run)._replace(seq_len=SQUAD_TOKENS, attention="eager")
            name = f"{run.suite} {run.workload} {run.row['job_precision']}"
            layout = _rented_layout(run.row["gpu"], recipe, shape.layers)
            results.append(TransformerRun(shape, layout, run.throughput * SQUAD_TOKENS, name))
    return results


def scaled_runs(folder: Path) -> tuple[list[MultiGpuRun], Counter[str]]:
    """Return the multi-GPU runs of multi_gpu.csv, and how many other rows were left out for each reason."""
    rows, results = read(folder / "multi_gpu.csv"), []
    with (folder / "multi_gpu.csv").open() as file:
        left_out = Counter({"marked as suspect in the file": len(list(csv.DictReader(file))) - len(rows)})
    for runs in series(rows, "gpus", "gpu precision"):
        one_gpu_run = next((run for run in runs if run.row["gpus"] == "1"), None)
        for run in runs:
            if not run.work.trains:
                left_out["generation with llama.cpp, and plan is for training"] += 1
            elif run.card is None:
                left_out[f"the catalog has no {run.row['gpu']}"] += 1
            elif one_gpu_run is None or not (one_gpu_run.work.batch and run.work.batch):
                left_out["no batch size or no run on one GPU, so the time of a step is unknown"] += 1
            elif run is one_gpu_run:
                left_out["on one GPU: these are given to the prediction"] += 1
            else:
                millions, units_a_sample = next(
                    sizes for name, sizes in WORKLOADS.items() if re.match(name, run.workload)
                )
                layout, one_gpu_step_s = (
                    _rented_layout(run.row["gpu"], _recipe_of(run), 1),
                    run.work.batch * units_a_sample / one_gpu_run.throughput,
                )
                results.append(
                    MultiGpuRun(
                        run.model, 1e6 * millions, layout, one_gpu_step_s, run.throughput / one_gpu_run.throughput
                    )
                )
    return results, left_out
