"""The memory of a fleet's sessions once their history is full: python -m benchmarks.fleet.memory

Eight hosts of a fleet are followed for simulated hours, and then held as often as makes up the fleet.
"""

import argparse
import pickle

from benchmarks.fleet.scale import INTERVAL_S, peak_mb, streams
from gputop.advisor.fleet.fleet import Fleet
from gputop.catalog import Catalog
from gputop.collectors.fleet_source import connecting
from gputop.config import Config
from gputop.samples import Origin
from scripts.simulate import START_S

FOLLOWED, ROUND_S = 8, 126  # a round is whole periods of the starved job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=128)
    parser.add_argument("--hours", type=float, default=2)
    args, fleet = parser.parse_args(), Fleet(Origin(simulated=True, fleet=True), Config(), Catalog())
    for number in range(args.hosts):
        fleet.add(connecting(f"node{number + 1}", START_S, "ssh"))
    ticks = list(zip(*streams(FOLLOWED, 2 * ROUND_S - INTERVAL_S)))[-ROUND_S // INTERVAL_S :]
    for later_s in range(0, round(3600 * args.hours), ROUND_S):
        for sample in (sample for tick in ticks for sample in tick):
            fleet.add(sample._replace(time_s=sample.time_s + later_s))
    packed, before_mb = pickle.dumps([each.tracks for each in fleet.sessions.values()]), peak_mb()
    copies = [pickle.loads(packed) for _ in range(args.hosts // FOLLOWED)]
    hosts, hours = len(copies) * FOLLOWED, fleet.duration_s / 3600
    print(f"{hosts} hosts after {hours:.1f} h: {peak_mb() - before_mb:.0f} MB of history")


if __name__ == "__main__":
    main()
