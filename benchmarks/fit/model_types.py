"""Ask `gputop fit` about every causal language model type of the installed transformers.

Each answer is compared with the true count of parameters, and is given for a GPU that is just too small for the
weights. A second table has the other classes that the formula knows, such as encoders and models that also see.
The exit status is 1 if any count is wrong, or if `fit` says that the weights fit that GPU.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.fit.library import Case, one_key_cases, sized_cases, usual_architecture
from gputop.cli.main import main as gputop
from gputop.estimate.memory.margin import DRIVER_BYTES, DRIVER_SHARE
from gputop.estimate.models.families import FAMILIES, WRAPPERS
from gputop.pytorch.trace.traced import ModelSource, ReportProgress
from gputop.pytorch.trace.tracing import Tracing
from gputop.units import GIB

EXACT = 0.001  # a count is exact if it is within this share of the true one
OUTCOMES = ("exact", "unknown", "wrong", "false Fits")
CONFIG_TITLES = {
    "default": "with the default config",
    "other sizes": "with other sizes",
    "keys omitted": "with other sizes and all other keys omitted",
    "one key changed": "with one key changed",
}
JOB = "--mode infer --precision bf16 --seq-len 16 --gpu too-small,vast --json"


class InProcessTracer(Tracing):
    """A tracer that runs in this process, so that torch is not imported anew for each of several hundred models."""

    def __init__(self, progress: ReportProgress) -> None:
        super().__init__(ModelSource())

    def __enter__(self) -> "InProcessTracer":
        return self

    def __exit__(self, *_: object) -> None:
        pass


def _report(case: Case, traced: bool) -> dict[str, Any]:
    """Return the JSON of `gputop fit`, for a GPU that offers 99.9% of what the weights take and for a vast one."""
    too_small_gb = (0.999 * 2 * case.parameters + DRIVER_BYTES) / (1 - DRIVER_SHARE) / GIB
    sizes_gb = {"too-small": round(too_small_gb, 4), "vast": 10**6}
    cards = {
        name: {"names": [name], "memory_gb": gb, "desktop": True, "bf16_tflops": 1} for name, gb in sizes_gb.items()
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, XDG_CONFIG_HOME=folder),
        mock.patch("gputop.pytorch.trace.client.Tracer", InProcessTracer),
        mock.patch(
            "gputop.commands.fit.predictors.TracePredictor.largest_batch", return_value=1
        ),  # it takes more traces
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        Path(folder, "gputop").mkdir()
        Path(folder, "gputop", "gpus.yaml").write_text(json.dumps(cards))
        Path(folder, "config.json").write_text(json.dumps(case.config))
        gputop(["fit", folder, *JOB.split(), *([] if traced else ["--formula"])])
    return dict(json.loads(printed.getvalue()))


def outcome(case: Case, traced: bool) -> tuple[str, str]:
    """Return one of OUTCOMES, and the reason or the error that goes with it."""
    report = _report(case, traced)
    if "error" in report:
        return "unknown", report["error"]["message"]
    fits = {card["catalog_id"]: card["fits"] for card in report["gpus"]}
    counted = report["model"]["parameters"]
    error = 0 if counted is None else counted / case.parameters - 1
    if fits["too-small"]:
        return "false Fits", f"{error:+.2%}"
    if abs(error) > EXACT or fits["vast"] is False:
        return "wrong", f"{error:+.2%}"
    return ("exact", "") if fits["vast"] else ("unknown", report["reason"])


def _traced_outcome(case: Case) -> tuple[str, str]:
    """Trace in a forked process, as some models crash the one that traces them."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(outcome, case, True).result()
        except BrokenProcessPool:
            return outcome(case, False)[0], "the trace crashed, so this is the formula's answer"


def _outcomes(model_type: str, architecture: str, methods: list[str]) -> Iterator[tuple[str, str, str]]:
    """Yield the method, the kind of config and the outcome of each case. Print those that are wrong."""
    for case in sized_cases(model_type, architecture):
        for method in methods:
            if method == "trace" and case.label == "other sizes":
                continue  # the config that omits keys has other sizes too, and a trace takes seconds
            results = [(case.label, case, *(_traced_outcome(case) if method == "trace" else outcome(case, False)))]
            if (method, case.label) == ("formula", "default") and results[0][2] == "exact":
                results += [("one key changed", item, *outcome(item, False)) for item in one_key_cases(case.config)]
            for kind, item, result, detail in results:
                if result in ("wrong", "false Fits") or (result, method) == ("unknown", "trace"):
                    print(f"{model_type}, {item.label}, by {method}: {result}: {detail}", flush=True)
                yield method, kind, result


def _score(title: str, classes: dict[str, str], methods: list[str]) -> tuple[str, bool]:
    """Return a table of the outcomes for these model types and their classes, and whether any was wrong."""
    tally: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    unbuilt = []
    for model_type, architecture in classes.items():
        outcomes = list(_outcomes(model_type, architecture, methods))
        unbuilt += [] if outcomes else [model_type]
        for method, kind, result in outcomes:
            tally[method, kind][result] += 1
    lines = [f"| {title} | Cases | Exact | Unknown | Wrong |", "|---|--:|--:|--:|--:|"]
    for (method, kind), counts in sorted(tally.items()):
        exact, unknown, wrong, false_fits = (counts[name] for name in OUTCOMES)
        name = f"{method.capitalize()}, {CONFIG_TITLES[kind]}"
        lines.append(f"| {name} | {counts.total():,} | {exact:,} | {unknown:,} | {wrong + false_fits:,} |")
    lines.append(f"\ntransformers {transformers.__version__} builds no model of: {', '.join(unbuilt) or 'none'}.")
    return "\n".join(lines), any(counts["wrong"] or counts["false Fits"] for counts in tally.values())


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.fit.model_types", description=__doc__)
    parser.add_argument("types", metavar="TYPE", nargs="*", help="only these model types")
    parser.add_argument("--method", choices=("formula", "trace"), help="only this one; the formula needs no torch")
    args = parser.parse_args()
    methods = [args.method] if args.method else ["formula", "trace"]
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    if "trace" in methods:  # a first trace imports much, which the forked processes then need not
        outcome(next(sized_cases("gpt2", "GPT2LMHeadModel")), traced=True)
    causal = dict(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    usual = {model_type: usual_architecture(model_type) for model_type in (*FAMILIES, *WRAPPERS)}
    others = {model_type: name for model_type, name in usual.items() if name and name != causal.get(model_type)}
    scores = [
        _score(title, {item: name for item, name in classes.items() if item in (args.types or classes)}, methods)
        for title, classes in (("Causal language models", causal), ("Other classes", others))
    ]
    print("", *(table for table, _ in scores), sep="\n\n")
    return any(is_wrong for _, is_wrong in scores)


if __name__ == "__main__":
    sys.exit(main())
