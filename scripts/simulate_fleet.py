"""Invented fleets, for the demo, the benchmarks and the tests. Nothing here is a measurement."""

from collections.abc import Callable, Iterable, Iterator
from heapq import merge

from gputop.collectors.fleet_source import silent_sample
from gputop.samples import Sample
from scripts.simulate import H100, START_S, Work, level, simulate, square

EIGHT = tuple(range(8))
_SCRIPT = "pretrain.py --batch-size 32 --precision bf16"
TRAINING = Work(f"python {_SCRIPT}", level(98), level(71680), EIGHT, launcher=f"torchrun {_SCRIPT}", user="llm")
STARVED = Work(
    "python train.py --data /data/imagenet --workers 2 --bf16",
    square(96, 6.3, 0.38),
    level(27400),
    main_cpu_pct=18,
    workers=2,
    worker_cpu_pct=96,
    user="vision",
)
NOTEBOOK = Work("python -m ipykernel_launcher", level(0), level(41000), main_cpu_pct=2, workers=0, user="intern")
HOT_MHZ, SW_THERMAL = 1200, 0x20


def on_host(name: str, samples: Iterable[Sample], group: str | None = None) -> Iterator[Sample]:
    """As a remote source gives them. With a `group`, its jobs are one with those of the other hosts that have it."""
    for sample in samples:
        gpus = tuple(
            gpu._replace(device=gpu.device._replace(uuid=gpu.device.uuid and f"GPU-{name}-{gpu.device.index}"))
            for gpu in sample.gpus
        )
        processes = tuple(process._replace(group=group) for process in sample.processes)
        yield sample._replace(host=sample.host._replace(name=name, via="ssh"), gpus=gpus, processes=processes)


def together(hosts: Iterable[Iterable[Sample]]) -> Iterator[Sample]:
    return merge(*hosts, key=lambda sample: sample.time_s)


def silenced(samples: Iterable[Sample], is_silent: Callable[[float], bool], reason: str) -> Iterator[Sample]:
    for sample in samples:
        yield silent_sample(sample, sample.time_s, "lost", reason) if is_silent(sample.time_s - START_S) else sample


def paced_by(samples: Iterable[Sample], hot: Iterable[int], from_s: float) -> Iterator[Sample]:
    """From then on those GPUs are too hot, and the others spin while they wait for them."""
    hot, speed = set(hot), HOT_MHZ / H100.clock_mhz
    for sample in samples:
        gpus = list(sample.gpus)
        for index, gpu in enumerate(gpus):
            if (now := gpu.reading) and now.power_w and sample.time_s >= START_S + from_s:
                now = now._replace(power_w=round(now.power_w * 0.72), energy_j=round((now.energy_j or 0) * 0.72))
                waiting = now._replace(
                    sm_active_pct=round((now.sm_active_pct or 0) * speed),
                    tensor_pct=round((now.tensor_pct or 0) * speed),
                )
                slow = now._replace(sm_clock_mhz=HOT_MHZ, throttle_mask=SW_THERMAL, temperature_c=88)
                gpus[index] = gpu._replace(reading=slow if index in hot else waiting)
        yield sample._replace(gpus=tuple(gpus))


def cluster_hosts(seconds: float, interval_s: float, first: int = 1) -> list[Iterator[Sample]]:
    """Eight hosts, numbered from `first`: a job on four with a hot GPU, a starved job, a notebook and healthy work."""

    def host(number: int, *works: Work, group: str | None = None) -> Iterator[Sample]:
        samples = simulate(H100, 8, works, seconds, interval_s, seed=first + number)
        return on_host(f"node{first + number}", samples, group)

    tuning = Work(
        "python finetune.py --bf16", level(95), level(58000), (0, 1, 2, 3), launcher="torchrun finetune.py", user="nlp"
    )
    speech = tuning._replace(command="python asr.py --bf16", launcher="torchrun asr.py", gpus=EIGHT, user="speech")
    return [
        *(paced_by(host(n, TRAINING, group=f"pretrain-{first}"), [5] * (n == 2), 40) for n in range(4)),
        host(4, STARVED._replace(gpus=(0, 1, 2, 3), launcher="torchrun train.py"), NOTEBOOK._replace(gpus=(6,))),
        host(5, tuning),
        host(6, speech),
        host(7),
    ]


def cluster(seconds: float, interval_s: float) -> Iterator[Sample]:
    *hosts, last = cluster_hosts(seconds, interval_s)
    return together([*hosts, silenced(last, lambda t: 160 <= t < 240, "The connection has closed.")])
