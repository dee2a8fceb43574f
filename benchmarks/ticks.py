"""What the advisor takes for each tick, on eight simulated GPUs with a full history: python -m benchmarks.ticks"""

import sys
import time

from gputop.advisor.session.history import READINGS_KEPT
from gputop.advisor.session.session import Session
from gputop.catalog import Catalog
from gputop.config import Config
from gputop.samples import Origin
from scripts.make_demos import PRETRAIN, STARVED
from scripts.simulate import H100, Work, level, simulate

BUDGET_MS = 3
TIMED_TICKS = 600
SMALL = Work("python train.py --batch-size 32", level(45), level(9000), power=0.3, sm_active=0.4)
HOSTS = {
    "One job on all eight": [PRETRAIN._replace(gpus=range(8), start_s=0)],
    "Eight jobs, starved or underused": [(STARVED if n % 2 else SMALL)._replace(gpus=(n,)) for n in range(8)],
}


def tick_times_ms(works: list[Work]) -> list[float]:
    session, times_ms = Session(Origin(simulated=True), Config(), Catalog()), []
    for sample in simulate(H100, 8, works, READINGS_KEPT + TIMED_TICKS):
        began_s = time.process_time()
        session.add(sample)
        times_ms.append(1000 * (time.process_time() - began_s))
    return times_ms[-TIMED_TICKS:]


def main() -> int:
    print("| Host | Mean, ms | Slowest tick, ms |\n|---|--:|--:|")
    means_ms = []
    for name, works in HOSTS.items():
        times_ms = tick_times_ms(works)
        means_ms.append(sum(times_ms) / len(times_ms))
        print(f"| {name} | {means_ms[-1]:.1f} | {max(times_ms):.0f} |", flush=True)
    return int(max(means_ms) >= BUDGET_MS)


if __name__ == "__main__":
    sys.exit(main())
