"""The advice on public reports of a symptom whose cause was confirmed: python -m benchmarks.reports

Each report is written as a simulated session. The symptom and the cause are the report's. The values that it does not
give are invented, and the right results are model-labelled.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from benchmarks.tables import print_header, print_row
from gputop.advisor.session.session import Session
from gputop.catalog import Catalog
from gputop.config import Config
from gputop.samples import Origin, Placement, Sample
from gputop.units import MIB
from scripts.simulate import H100, RTX4090, START_S, T4, Model, Work, level, simulate

K80 = Model("Tesla K80", "102d", 3.7, 11441, 28, 149, 875)
P100 = Model("Tesla P100-PCIE-16GB", "15f8", 6.0, 16384, 30, 250, 1328)
TITAN_X = Model("TITAN X (Pascal)", "1b00", 6.1, 12288, 18, 250, 1800)
LAPTOP = Model("GeForce GTX 1070", "1be1", 6.1, 8192, 10, 115, 1700)
RTX_PRO = Model("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "2bb1", 12.0, 97887, 30, 600, 2600)
SIZING = ("batch-size", "gpu-downgrade", "gpu-upgrade")


class Report(NamedTuple):
    """A public report, as samples, with the rules that must and must not have advice to act on."""

    address: str  # on github.com
    about: str
    samples: Callable[[], Iterable[Sample]]
    must_find: tuple[str, ...]  # any one of them
    must_not_find: tuple[str, ...] = SIZING  # when the session ends


def _with(record: Any, fields: dict[str, Any]) -> Any:
    """Return the record with those of the fields that it has replaced."""
    return record._replace(**{name: value for name, value in fields.items() if name in record._fields})


def _changed(samples: Iterable[Sample], fields_at: Callable[[float, int], dict[str, Any]]) -> Iterator[Sample]:
    """Yield the samples with fields of each GPU set. `fields_at` takes the second and the GPU's index."""
    for sample in samples:
        gpus = []
        for gpu in sample.gpus:
            fields = fields_at(sample.time_s - START_S, gpu.device.index)
            parts = {part: _with(getattr(gpu, part), fields) for part in ("device", "reading", "health")}
            gpus.append(gpu._replace(**parts))
        yield sample._replace(gpus=tuple(gpus))


def _stuck_in_p8() -> Iterable[Sample]:
    samples = simulate(K80, 1, [Work("python train.py", level(99), level(7000), power=0.15)], 120)
    return _changed(samples, lambda _s, _gpu: {"pstate": 8, "sm_clock_mhz": 324, "pcie_gen": 1, "max_pcie_gen": 3})


def _checkpoint_on_gpu_0() -> Iterator[Sample]:
    work = Work("python main.py", level(95), level(9000), gpus=range(4), launcher="python -m torch.distributed.launch")
    for sample in simulate(TITAN_X, 4, [work], 120):
        strays = (Placement(placed.pid, 0, 950 * MIB) for placed in sample.placements if placed.gpu)
        yield sample._replace(placements=(*sample.placements, *strays))


def _growing_graph() -> Iterable[Sample]:
    """A step takes 0.4 s at first and 1 s after two hours, of which the GPU always works 0.3 s."""
    work = Work("python tools/train_net.py", lambda s: 30 / (0.4 + 0.6 * s / 7200), level(11600), workers=0)
    return simulate(TITAN_X, 1, [work], 7200, interval_s=5)


def _hot_laptop() -> Iterable[Sample]:
    def heat(second: float, _gpu: int) -> dict[str, Any]:
        clock_mhz = max(1700 - 4 * max(second - 120, 0), 900)
        mask = 0x20 if second > 120 else 0
        return {"temperature_c": min(55 + second / 3.5, 91), "sm_clock_mhz": clock_mhz, "throttle_mask": mask}

    return _changed(simulate(LAPTOP, 1, [Work("python cifar10_train.py", level(85), level(7700))], 480), heat)


def _hung_from_the_start() -> Iterable[Sample]:
    work = Work("python train.py", level(99), level(980), range(4), power=0.15, bus=0, workers=0, launcher="torchrun")
    return simulate(RTX4090, 4, [work], 600, interval_s=2)


def _kept_graph() -> Iterable[Sample]:
    work = Work("python bilstm_crf.py", level(22), lambda s: 500 + 9 * s, workers=0)
    return simulate(TITAN_X, 1, [work], 600)


def _link_held_at_gen_2() -> Iterable[Sample]:
    work = Work("python train.py", level(100), level(80000), gpus=range(4), launcher="torchrun")
    link = {"max_pcie_gen": 5, "max_pcie_width": 16, "pcie_rx_mibs": 5000}
    return _changed(simulate(RTX_PRO, 4, [work], 120), lambda _s, gpu: link | {"pcie_gen": 2 if gpu == 3 else 5})


def _too_many_threads() -> Iterable[Sample]:
    """Eight processes keep 118 cores busy, and their GPUs are at 73%."""
    command = "python -m torchtitan.experiments.rl.train"
    work = Work(command, level(73), level(70000), range(8), main_cpu_pct=1475, workers=0, noise_pct=9, launcher=command)
    return simulate(H100, 8, [work], 300, interval_s=2)


def _cpu_build_of_onnx_runtime() -> Iterable[Sample]:
    work = Work("/data/ai/venv/bin/python dispatcher.py", level(0), level(300), main_cpu_pct=750, workers=0)
    return simulate(T4, 1, [work], 400, interval_s=2)


def _one_of_four_gpus_computes() -> Iterable[Sample]:
    samples = simulate(P100, 4, [Work("python bottrainer.py", level(80), level(15600), range(4), workers=0)], 400, 2)
    idle = {"util_pct": 0, "util_samples_pct": (0,) * 5, "memory_bus_pct": 0, "power_w": 32, "energy_j": 64}
    return _changed(samples, lambda _s, gpu: idle if gpu else {})


REPORTS = (
    Report(
        "microsoft/pai/issues/3387",
        "A GPU stays in P8 under load, until its clocks are set",
        _stuck_in_p8,
        ("power-throttle",),
        (*SIZING, "link-degraded"),
    ),
    Report(
        "NVIDIA/apex/issues/222",
        "Ranks hold memory on GPU 0: torch.load without map_location",
        _checkpoint_on_gpu_0,
        ("stray-context",),
        ("taking-turns", "straggler"),
    ),
    Report(
        "smallcorgi/Faster-RCNN_TF/issues/10",
        "Steps slow down: tf.assign in the loop grows the graph",
        _growing_graph,
        ("slowdown",),
    ),
    Report(
        "tensorflow/tensorflow/issues/40042",
        "Steps slow down: the GPU overheats",
        _hot_laptop,
        ("thermal-throttle",),
        (*SIZING, "slowdown", "power-throttle"),
    ),
    Report(
        "NVIDIA/nccl-tests/issues/117",
        "Ranks freeze at 99% after they start: peer-to-peer is broken",
        _hung_from_the_start,
        ("hang",),
        (*SIZING, "on-cpu"),
    ),
    Report(
        "pytorch/pytorch/issues/1840",
        "Memory grows: a sum of losses keeps every graph",
        _kept_graph,
        ("memory-leak",),
    ),
    Report(
        "local-inference-lab/rtx6kpro/pull/88",
        "One link is held at PCIe gen 2, at 100% utilization",
        _link_held_at_gen_2,
        ("link-degraded",),
    ),
    Report(
        "pytorch/torchtitan/issues/4038",
        "GPUs wait: without OMP_NUM_THREADS, each process takes every core",
        _too_many_threads,
        ("input-starved", "host-bound"),
    ),
    Report(
        "snapotter-hq/SnapOtter/issues/490",
        "The model runs on the CPU: onnxruntime replaced onnxruntime-gpu",
        _cpu_build_of_onnx_runtime,
        ("on-cpu",),
        (*SIZING, "idle-holder"),
    ),
    Report(
        "bshao001/ChatLearner/issues/35",
        "TensorFlow fills four GPUs, and computes on the first",
        _one_of_four_gpus_computes,
        ("idle-holder",),
        ("taking-turns", "straggler", "hang", "on-cpu"),
    ),
)


def judge(report: Report, catalog: Catalog) -> tuple[bool, list[str]]:
    """Return whether the advice at the end of a report's session is right, and the rules that have some to act on."""
    session = Session(Origin(), Config(), catalog)
    for sample in report.samples():
        session.add(sample)
    rules = list(dict.fromkeys(found.advice.rule for found in session.findings.current if found.advice.actionable))
    return not set(rules).isdisjoint(report.must_find) and set(rules).isdisjoint(report.must_not_find), rules


def main() -> int:
    print_header("Report", "Symptom and cause", "Advice", "Right", text_columns=4)
    catalog, right_count = Catalog(), 0
    for report in REPORTS:
        is_right, rules = judge(report, catalog)
        right_count += is_right
        advice = ", ".join(f"`{rule}`" for rule in rules) or "None"
        print_row(f"https://github.com/{report.address}", report.about, advice, "Yes" if is_right else "No")
    print(f"\n{right_count} of {len(REPORTS)} are right.")
    return 0 if right_count == len(REPORTS) else 1


if __name__ == "__main__":
    sys.exit(main())
