"""Replay real logs, and compare with the figures in their index: python -m benchmarks.logs FOLDER"""

import csv
import json
import math
import subprocess
import sys
from pathlib import Path

# The index's column, the report's field, and the factor between them.
FIGURES = {
    "samples_gpu0": ("samples", 1),
    "mean_util_gpu0": ("util_pct_mean", 1),
    "peak_memory_mib_gpu0": ("memory_used_bytes_max", 2**20),
    "mean_power_w_gpu0": ("power_w_mean", 1),
}


def compare(folder: Path, row: dict[str, str]) -> tuple[bool, str]:
    columns = row["notes"].partition("columns: ")[2].split()
    options = ["--columns", ",".join(columns)] if columns else []
    command = [sys.executable, "-m", "gputop", "replay", str(folder / row["file"]), "--json", *options]
    report = json.loads(subprocess.run(command, capture_output=True).stdout)
    if "error" in report:
        return False, f"does not open: {report['error']['message']}"
    first = report["gpus"][0]
    found = {
        column: (value := first["summary"][field]) and value / factor for column, (field, factor) in FIGURES.items()
    }
    found |= {"gpus": len(report["gpus"]), "duration_s": report["duration_s"] if row["duration_s"] else None}
    wrong = [
        f"{column} is {value}, not {row[column] or 'unknown'}"
        for column, value in found.items()
        if (value is None) != (row[column] == "")
        or (
            value is not None
            and not math.isclose(value, float(row[column]), abs_tol=0.051 if column == "duration_s" else 0.011)
        )
    ]
    if (first["name"] or "") != row["gpu_name"]:
        wrong.append(f"the name is {first['name']}")
    return not wrong, "; ".join(wrong) or f"matches; ends {first['phase']}"


def main(folder: Path) -> int:
    with (folder / "index.csv").open() as file:
        rows = list(csv.DictReader(file))
    matched = 0
    for row in rows:
        matches, verdict = compare(folder, row)
        matched += matches
        print(f"{row['file']:<45}{verdict}")
    print(f"{matched} of {len(rows)} give their figures")
    return int(matched < len(rows))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
