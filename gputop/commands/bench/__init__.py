"""gputop bench: is this card as fast as it should be?"""

import argparse
import asyncio
import re
import signal
import sys

from gputop.cli.context import CommandContext, print_json
from gputop.cli.flag_values import list_options, number
from gputop.cli.watching import until_signalled
from gputop.commands.bench import saved_runs
from gputop.commands.bench.benchmark import Benchmark
from gputop.commands.bench.comparison import compare
from gputop.commands.bench.json_result import BenchReport, bench_json, history_json
from gputop.commands.bench.results import TESTS, plan_durations
from gputop.commands.bench.text import bench_text, history_text
from gputop.commands.bench.verdict import judge
from gputop.errors import GputopError, usage_error
from gputop.render.terminal import print_lines, text_width

SHARED_FLAGS = ()
EXAMPLES = """\
  gputop bench                  is the first GPU healthy? It takes a minute
  gputop bench -o 3 --quick     check GPU 3 in 20 seconds
  gputop bench --history        list the earlier results
"""

DURATION_S, QUICK_S = 60, 20
INTERRUPTED = 128 + signal.SIGINT  # the exit status
CAUSES_SHOWN = 2


def _test_group(test: str) -> str:
    """Return the group that a test is in: "matmul" for "matmul-bf16"."""
    return test.partition("-")[0]


_GROUPS = list(dict.fromkeys(map(_test_group, TESTS)))


def _parse_device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?|(GPU|MIG)-[\w/-]+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda:N or a UUID; -o takes nvidia-smi's index")
    return text


def _parse_test(text: str) -> str:
    """Accept the name of a test or of a group of tests."""
    names = dict.fromkeys([*_GROUPS, *TESTS])
    if text not in names:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(names)}")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `gputop bench`."""
    add = parser.add_argument_group("what to measure").add_argument
    add("-o", "--only", metavar="INDEX", help="the GPU, by nvidia-smi's index", **list_options(number(int, 0)))
    about = "cuda:N, a GPU's or MIG instance's UUID, or cpu (default: cuda)"
    add("--device", type=_parse_device, default="cuda", help=about)
    add("--quick", action="store_true", help=f"take {QUICK_S} s, which is too short to show poor cooling")
    about = f"seconds for all the tests (default: {DURATION_S})"
    add("--duration", metavar="S", type=number(float, 0.1, 86400), help=about)
    about = f"only these groups ({', '.join(_GROUPS)}) or tests (such as matmul-bf16)"
    add("--tests", metavar="NAME,...", help=about, **list_options(_parse_test))
    add("--force", action="store_true", help="run even on a GPU that is in use")
    about = "measure with this Python's torch (default: gputop's own Python)"
    add("--python", metavar="PATH", default=sys.executable, help=about)
    add = parser.add_argument_group("saved runs").add_argument
    add("--history", action="store_true", help="list the saved runs, and measure nothing")
    add("--no-save", action="store_true", help="do not keep this run for later ones to be compared with")


def run(args: argparse.Namespace) -> int:
    """Measure a device and print the verdict, or list the saved runs. Return the exit status."""
    _check_flags(args)
    context = CommandContext.of(args)
    if args.history:
        _print_history(context)
        return 0
    benchmark = Benchmark(context, _plan(args))
    asyncio.run(until_signalled(benchmark.measure()))
    if benchmark.was_stopped and not benchmark.runner.measurements:
        return INTERRUPTED
    report = _report(benchmark)
    if not (args.no_save or benchmark.was_stopped):
        report = saved_runs.save(report)
    if args.json:
        print_json(bench_json(report))
    else:
        print_lines(bench_text(report, text_width()), context.appearance)
    return INTERRUPTED if benchmark.was_stopped else report.judgement.exit_status


def _check_flags(args: argparse.Namespace) -> None:
    """Raise a usage error for flags that conflict, or that bench cannot honour."""
    if len(set(args.only)) > 1:
        raise usage_error("bench measures one GPU at a time. Give -o one index.")
    if args.only and args.device != "cuda":
        raise usage_error("Name the device with -o or with --device, not both.")
    if args.quick and args.duration:
        raise usage_error("Give --quick or --duration, not both.")
    if args.demo is not None:
        raise usage_error("bench measures real hardware, and has no --demo.")
    if args.export:
        raise usage_error("bench records no snapshot. --json prints all that it found.")


def _plan(args: argparse.Namespace) -> dict[str, float]:
    """Return the seconds for each chosen test. Without --duration, fewer tests take less time in all."""
    tests = [test for test in TESTS if not args.tests or test in args.tests or _test_group(test) in args.tests]
    full_s = QUICK_S if args.quick else DURATION_S
    default_s = full_s * sum(TESTS[test].weight for test in tests) / sum(test.weight for test in TESTS.values())
    return plan_durations(tests, args.duration or default_s)


def _print_history(context: CommandContext) -> None:
    saved, notes = saved_runs.load()
    if context.args.json:
        print_json(history_json(saved, notes))
    else:
        print_lines(history_text(saved, notes, saved_runs.runs_folder(), text_width()), context.appearance)


def _report(benchmark: Benchmark) -> BenchReport:
    """Judge a finished benchmark and compare it with the saved runs. Raise an error if it found nothing at all."""
    result, device = benchmark.result()
    judgement = judge(result, device, benchmark.was_stopped)
    if not result.measured and judgement.verdict != "faulty":
        causes = [f"{test.label}: {test.detail}" for test in result.measurements[:CAUSES_SHOWN]]
        raise benchmark.cuda_error or GputopError("nothing-measured", f"Nothing was measured. {'. '.join(causes)}.")
    saved, notes = saved_runs.load(result.device_id)
    return BenchReport(result, device, judgement, compare(result, [earlier.run for earlier in saved]), notes)
