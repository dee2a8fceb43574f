"""Write the simulated sessions in snapshots/, and their manifest: python -m scripts.make_demos"""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from gputop.recording.snapshot.codec import SCHEMA
from gputop.recording.snapshot.export import Export
from gputop.samples import Origin, Sample
from scripts.simulate import A100, H100, RTX4090, Work, level, ramp, simulate, square
from scripts.simulate_fleet import cluster
from scripts.simulate_job import PID, fine_tuning

FOLDER = Path(__file__).parent.parent / "snapshots"
SECONDS = 600
FLEET_SECONDS, FLEET_INTERVAL_S = 330, 5  # to keep it small


def _pretraining(t: float) -> float:
    """A warm-up, and an evaluation every 100 s."""
    return 97 * t / 14 if t < 14 else 55 if t % 100 > 94 else 97


PRETRAIN = Work(
    "python -u pretrain.py --batch-size 32 --precision bf16",
    _pretraining,
    ramp(71680, 12),
    gpus=(0, 1, 2, 3),
    launcher="torchrun --nproc-per-node 4 pretrain.py --batch-size 32 --precision bf16",
    start_s=34,
)
STARVED = Work(
    "python train.py --data /data/imagenet --batch-size 256 --workers 2",
    square(96, 6.3, 0.38),
    ramp(27400, 6),
    main_cpu_pct=18,
    workers=2,
    worker_cpu_pct=96,
    user="vision",
    start_s=6,
)
FP32 = Work(
    "python finetune.py --model bert-large --batch-size 32",
    ramp(99, 8),
    ramp(9216, 6),
    power=0.57,
    sm_active=0.81,
    tensor=0.001,
    fp32=0.58,
    bus=0.21,
    user="nlp",
    start_s=12,
)
LEAK = Work("python finetune.py --lora --batch-size 4", level(93), lambda t: 12288 + 22 * t, noise_pct=5, end_s=535)

DEMOS: dict[str, tuple[str, Iterator[Sample]]] = {
    "node": (
        "Eight H100s: a healthy job, a starved one, and one in fp32.",
        simulate(H100, 8, [PRETRAIN, STARVED._replace(gpus=(4,)), FP32._replace(gpus=(5,))], SECONDS),
    ),
    "job": ("A fine-tuning job, seen from inside: its settings, its progress and its stack.", fine_tuning(SECONDS)),
    "starved": ("An A100 that waits for its data loader.", simulate(A100, 1, [STARVED], SECONDS)),
    "fp32": ("A small fp32 job on an H100.", simulate(H100, 1, [FP32], SECONDS)),
    "leak": ("An RTX 4090 whose job leaks memory until it dies.", simulate(RTX4090, 1, [LEAK], SECONDS)),
    "fleet": (
        "Eight hosts: a hot GPU holds a job back, and one host is lost.",
        cluster(FLEET_SECONDS, FLEET_INTERVAL_S),
    ),
}


def main() -> None:
    manifest = []
    for name, (about, samples) in DEMOS.items():
        path = FOLDER / f"{name}.jsonl.gz"
        origin = Origin(simulated=True, about=about, fleet=name == "fleet", attached_pid=PID if name == "job" else None)
        export = Export(path, origin, overwrite=True)
        for sample in samples:
            export.add(sample)
        export.close()
        path.chmod(0o644)
        content = path.read_bytes()
        facts = {
            "schema": SCHEMA,
            "simulated": True,
            "bytes": len(content),
            "sha256": hashlib.sha256(content).hexdigest(),
        }
        manifest.append({"name": name, "file": path.name, "about": about, **facts})
    (FOLDER / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")


if __name__ == "__main__":
    main()
