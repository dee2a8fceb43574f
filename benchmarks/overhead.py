"""What gputop costs beside nvitop and gpustat, in one run on the stand-in driver: python -m benchmarks.overhead

The driver is simulated and its calls are nearly free, so this measures the clients alone.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

RIG = Path(__file__).parent.parent / "tests" / "rig"
MONITORS = ("gputop --interval 1", "nvitop -m --interval 1", "gpustat -f -i 1")
ONE_SHOTS = ("gputop --json", "gpustat --json", "nvitop -1")
WARM_UP_S = 30  # so that the graphs are full and the advisor has spoken


def measure(scenario: str, *options: str) -> list[dict[str, Any]]:
    environment = dict(os.environ, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # pip compiles the peers, and an editable gputop compiles itself
    meter = [sys.executable, str(RIG / "overhead"), "--json", *options]
    command = [sys.executable, str(RIG / "rig"), scenario, "--at", "20", "--", *meter]
    return list(json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout))


def main() -> int:
    shots = measure("h100x8-training", "--once", "--repeats", "7", *ONE_SHOTS)
    print("| One shot | Wall, s |\n|---|--:|")
    print(*(f"| `{shot['command']}` | {shot['wall_s']:.2f} |" for shot in shots), sep="\n")
    print(
        "\n| Scenario | Monitor | CPU, % of a core | RSS, MiB | Bytes/s | First frame, s |\n|---|---|--:|--:|--:|--:|"
    )
    results = {}
    for scenario, text in (("h100x8-training", "train.py"), ("crowded", "sweep.py")):
        options = "--text", text, "--warmup", str(WARM_UP_S), "--seconds", "12"
        results[scenario] = measure(scenario, *options, *MONITORS)
        for run in results[scenario]:
            figures = "{cpu_percent:.1f} | {rss_mib:.0f} | {bytes_per_s:,.0f} | {first_frame_s:.2f}".format(**run)
            print(f"| `{scenario}` | `{run['command']}` | {figures} |", flush=True)
    ours, nvitop, _ = results["h100x8-training"]
    return int(ours["cpu_percent"] > nvitop["cpu_percent"] or shots[0]["wall_s"] > shots[1]["wall_s"])


if __name__ == "__main__":
    sys.exit(main())
