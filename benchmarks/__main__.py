"""Run the benchmarks, and list which of them passed, missed a target or could not run.

With --write, their tables also replace those on docs/accuracy.md and docs/cost.md. benchmarks/tables.py describes the
markers that say where each table goes.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.tables import TableNotPrinted, print_header, print_row, update_page

ROOT = Path(__file__).parent.parent
PAGES = (ROOT / "docs/accuracy.md", ROOT / "docs/cost.md")


class Benchmark(NamedTuple):
    """One run of a module in this package."""

    command: str  # the module and its arguments; {truth} and {logs} stand for the folders given by --truth and --logs
    variant: str | None = None  # tells apart the names of several runs of one module
    required_program: str | None = None

    @property
    def module(self) -> str:
        return self.command.split()[0]

    @property
    def name(self) -> str:
        """Return the name by which the command line and the pages' markers refer to this benchmark."""
        return f"{self.module}-{self.variant}" if self.variant else self.module


class Outcome(NamedTuple):
    """How the run of one benchmark ended."""

    description: str
    failed: bool = False


GROUPS = {
    # These measure time or memory on this machine, so they need idle cores.
    "costs": (
        Benchmark("overhead"),
        Benchmark("attach_cost --rounds 14"),
        Benchmark("ticks"),
        Benchmark("week --interval 1"),
        Benchmark("storage"),
        Benchmark("long_log 1000000 10000000"),
        Benchmark("refusal"),
        Benchmark("importing"),
        Benchmark("recorder"),
        Benchmark("probe.overhead --widths 8"),
        Benchmark("probe"),
        Benchmark("closed_loop"),
        Benchmark("stacks"),
        Benchmark("tune --only real", variant="real"),
        Benchmark("fit.cpu"),
        Benchmark("fit.cost"),
        Benchmark("plan.search"),
        Benchmark("bench_timing"),
        Benchmark("fleet.scale"),
        Benchmark("fleet.memory"),
        Benchmark("prometheus --seed 1", required_program="prometheus"),
        Benchmark("prometheus.round_trip", required_program="prometheus"),
    ),
    # These compare gputop's answers with simulated or published ones.
    "scores": (
        Benchmark("rules --seed 4 --sessions 1620"),
        Benchmark("rules --seed 4 --skim", variant="skim"),
        Benchmark("scenarios"),
        Benchmark("fleet.rules"),
        Benchmark("diff --no-rules"),
        Benchmark("diff --no-rules --probed", variant="probed"),
        Benchmark("diff --logs {logs}", variant="logs"),
        Benchmark("tune --only simulated"),
        Benchmark("logs {logs}"),
        Benchmark("real_jobs {logs}/jobs"),
        Benchmark("known {logs}/known"),
        Benchmark("reports"),
        Benchmark("accuracy {truth}"),
        Benchmark("fit {truth}"),
        Benchmark("fit.model_types"),
        Benchmark("fit.agreement"),
        Benchmark("fit_margins {truth}"),
        Benchmark("plan {truth}"),
        Benchmark("setting_gains {truth}"),
    ),
}


def missing_requirement(benchmark: Benchmark, args: argparse.Namespace) -> str | None:
    """Return the folder or program that the benchmark needs and does not have, or None if it can run."""
    if "{truth}" in benchmark.command and not args.truth:
        return "--truth FOLDER"
    if "{logs}" in benchmark.command and not args.logs:
        return "--logs FOLDER"
    if benchmark.required_program and not shutil.which(benchmark.required_program):
        return benchmark.required_program
    return None


def run_module(words: list[str]) -> subprocess.CompletedProcess[str]:
    """Run `python -m WORDS`, and show its output as it comes. Return its exit status and that output."""
    print(f"\n## {shlex.join(['python', '-m', *words])}\n", flush=True)
    environment = dict(os.environ, PYTHONPATH=os.pathsep.join(map(str, (ROOT, ROOT / "tests/rig"))))
    lines = []
    with subprocess.Popen([sys.executable, "-m", *words], env=environment, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout
        for line in child.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    return subprocess.CompletedProcess(child.args, child.returncode, "".join(lines))


def write_tables(benchmark: Benchmark, output: str) -> None:
    """Copy the benchmark's printed tables into the pages. If one of them is missing, no page is changed."""
    texts = {page: update_page(page.read_text(encoding="utf-8"), benchmark.name, output) for page in PAGES}
    for page, text in texts.items():
        page.write_text(text, encoding="utf-8")


def run_benchmark(benchmark: Benchmark, args: argparse.Namespace) -> Outcome:
    """Run one benchmark if it has what it needs. With --write, its tables are written even if it misses a target."""
    if missing := missing_requirement(benchmark, args):
        return Outcome(f"not run: it needs {missing}")
    words = [word.format(truth=args.truth, logs=args.logs) for word in f"benchmarks.{benchmark.command}".split()]
    if benchmark.module == "rules":
        words += args.rules
    began_s = time.monotonic()
    result = run_module(words)
    failed = result.returncode != 0
    description = f"{'missed a target or failed' if failed else 'passed'}, in {time.monotonic() - began_s:.0f} s"
    if args.write:
        try:
            write_tables(benchmark, result.stdout)
        except TableNotPrinted as error:
            print(f"The tables of {benchmark.name} were not written: {error}", file=sys.stderr)
            return Outcome(f"{description}; its tables were not written", failed=True)
    return Outcome(description, failed)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    names = {*GROUPS, *(benchmark.name for group in GROUPS.values() for benchmark in group)}
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", metavar="NAME", nargs="*", help=f"run only these of: {', '.join(sorted(names))}")
    parser.add_argument("--truth", type=Path, metavar="FOLDER", help="the folder of published measurements")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="the folder of real logs, with their index.csv")
    parser.add_argument("--write", action="store_true", help="replace the tables in the docs with the printed ones")
    parser.add_argument("--rules", type=shlex.split, default=[], metavar="FLAGS", help="flags for benchmarks.rules")
    args = parser.parse_args(argv)
    if unknown := set(args.names) - names:
        parser.error(f"there is no benchmark {min(unknown)!r}")
    if args.write and args.rules:
        parser.error("--write cannot be used with --rules, because the docs name the flags that their tables come from")
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse_arguments(argv)
    outcomes = {
        benchmark.name: run_benchmark(benchmark, args)
        for group_name, group in GROUPS.items()
        for benchmark in group
        if not args.names or group_name in args.names or benchmark.name in args.names
    }
    print_header("Benchmark", "Outcome", text_columns=2)
    for name, outcome in outcomes.items():
        print_row(f"`{name}`", outcome.description)
    return int(any(outcome.failed for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
