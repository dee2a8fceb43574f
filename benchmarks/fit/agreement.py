"""Compare the formula with a trace of the model's own class, for every model type that the formula knows.

The exit status is 1 if a KV cache differs, or if a traced peak is above the formula's with its slack and margin.
"""

import argparse
import sys
import warnings
from collections.abc import Iterator

import transformers

from benchmarks.accuracy.scores import percentile
from benchmarks.fit.library import sized_cases, usual_architecture
from gputop.estimate.memory.cache import final_cache_bytes
from gputop.estimate.memory.formula import peak_by_formula
from gputop.estimate.memory.margin import CONTEXT_BYTES, needed_bytes
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.config import shape_of
from gputop.estimate.models.families import FAMILIES, WRAPPERS
from gputop.estimate.models.shape import Shape
from gputop.pytorch.trace.client import Tracer
from gputop.pytorch.trace.traced import ModelSource

CACHE_TOLERANCE = 0.01
LONG_PROMPT = 12288  # beyond every default window
RECURRENT_TOKENS = 512  # linear attention loops over chunks of the sequence, which is slow to trace
JOBS = {
    "inference": Recipe("infer", optimizer="none", batch=4, seq_len=LONG_PROMPT),
    "LoRA": Recipe("lora", batch=4),
    "QLoRA": Recipe("qlora", batch=4, checkpointing=True),
    "training": Recipe("train", mixed=True, batch=4),
}


def _recipe_for_model(recipe: Recipe, shape: Shape) -> Recipe:
    """Return the job with a length and an attention that the model has."""
    may_exceed_context = shape.rotary and shape.window  # so that the prompt is longer than the window
    length = recipe.seq_len if may_exceed_context else min(recipe.seq_len, shape.context or 512)
    if shape.recurrent:
        length = RECURRENT_TOKENS
    if shape.patch:
        length = ((shape.image_size or 0) // shape.patch) ** 2 + 1
    return recipe._replace(seq_len=length, attention="sdpa" if shape.fused_attention == "sdpa" else "eager")


def _compare_jobs(tracer: Tracer, shape: Shape) -> Iterator[tuple[str, float, str]]:
    """Yield each job with the formula's error on the peak, and with what is wrong, if anything is."""
    for job, usual in JOBS.items():
        recipe = _recipe_for_model(usual, shape)
        traced, predicted = tracer.trace(recipe), peak_by_formula(shape, recipe)
        problems = [] if traced.kind == "transformers" else [" ".join(traced.notes)]
        if traced.memory.peak_bytes > needed_bytes(predicted, "formula") - CONTEXT_BYTES:
            problems.append("the trace is above the margin")
        cache_bytes = final_cache_bytes(shape, recipe)
        if (
            job == "inference"
            and abs(cache_bytes - traced.kept_cache_bytes) > CACHE_TOLERANCE * traced.kept_cache_bytes
        ):
            problems.append(f"the cache is {cache_bytes:,.0f} bytes, and {traced.kept_cache_bytes:,.0f} in the trace")
        yield job, predicted.peak_bytes / traced.memory.peak_bytes - 1, "; ".join(problems)


def _compare_types(model_types: list[str]) -> Iterator[tuple[str, list[tuple[str, float, str]]]]:
    """Yield each model type with the comparison of its jobs, on that type's default config."""
    with Tracer() as tracer:
        for model_type in model_types:
            if architecture := usual_architecture(model_type):
                config = next(sized_cases(model_type, architecture)).config
                shape = shape_of(config, model_type)
                tracer.source = ModelSource(config, shape)
                yield model_type, list(_compare_jobs(tracer, shape))


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.fit.agreement", description=__doc__)
    parser.add_argument("types", metavar="TYPE", nargs="*", help="only these model types")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    errors: dict[str, list[float]] = {job: [] for job in JOBS}
    missed = 0
    for model_type, compared in _compare_types(parser.parse_args().types or [*FAMILIES, *WRAPPERS]):
        print(
            model_type,
            *(f"{job} {error:+.1%} {problem}".strip() for job, error, problem in compared),
            sep=", ",
            flush=True,
        )
        for job, error, problem in compared:
            errors[job].append(error)
            missed += bool(problem)
    print("\n| Job | Types | Median | p90 | Lowest | Highest |\n|---|--:|--:|--:|--:|--:|")
    for job, values in errors.items():
        median, p90 = (percentile(map(abs, values), share) for share in (50, 90))
        print(f"| {job} | {len(values)} | {median:.1%} | {p90:.1%} | {min(values):+.1%} | {max(values):+.1%} |")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
