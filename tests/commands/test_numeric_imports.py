"""numpy and scipy are slow to load, so only a `diff` or a `tune` that really runs may load them."""

import subprocess
import sys

import pytest

REPORT = """
import contextlib, os, sys
from gputop.cli.main import main
os.environ.pop("OPENBLAS_NUM_THREADS", None)
with contextlib.suppress(SystemExit):
    main(sys.argv[1:])
print("numpy" in sys.modules, "OPENBLAS_NUM_THREADS" in os.environ, len(os.listdir("/proc/self/task")))
"""


@pytest.mark.parametrize(
    ("arguments", "loads_numpy"),
    [("diff --help", False), ("tune --help", False), ("completion bash", False), ("diff absent.csv absent.csv", True)],
)
def test_numpy_is_loaded_only_for_real_work_and_leaves_no_threads_or_variable(arguments, loads_numpy):
    done = subprocess.run([sys.executable, "-c", REPORT, *arguments.split()], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == f"{loads_numpy} False 1"
