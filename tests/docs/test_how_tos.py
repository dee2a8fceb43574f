"""Follow each contributors' how-to on a copy of the code, and run the test that the page gives."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.examples import code_blocks
from tests.support import ROOT


def copy_of_the_code():
    copy = Path("copy").absolute()
    for folder in ("gputop", "tests"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("rig"))
    for shared in ("catalog", "snapshots", "scripts", "pyproject.toml", "tests/rig"):
        (copy / shared).symlink_to(ROOT / shared)
    return copy


def follow(step, path):
    """Write a step's Python to its file, or add the new line of each diff after the line that stands above it."""
    for code in code_blocks(step, "python"):
        assert not path.exists()
        path.write_text(code)
    for diff in code_blocks(step, "diff"):
        old_line, new_line = (line[1:] for line in diff.splitlines(keepends=True))
        assert path.read_text().count(old_line) == 1
        path.write_text(path.read_text().replace(old_line, old_line + new_line))


@pytest.mark.parametrize("thing", ["rule", "command", "page", "gpu-maker"])
def test_a_how_to_works_as_written(thing):
    copy = copy_of_the_code()
    page = (ROOT / f"docs/contributing/add-a-{thing}.md").read_text()
    write, list_it, test_it = re.findall(r"^## \d\. [^`]*`(.*?)`\n(.*?)(?=^## |\Z)", page, re.MULTILINE | re.DOTALL)
    for name, step in (write, list_it, test_it):
        follow(step, copy / name)

    pytest_command = [sys.executable, "-m", "pytest", "-n0", f"--basetemp={copy}-tmp", test_it[0]]
    environment = os.environ | {"PYTHONPATH": str(copy)}
    done = subprocess.run(pytest_command, cwd=copy, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
