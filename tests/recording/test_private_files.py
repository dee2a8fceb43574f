import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gputop.errors import GputopError
from gputop.recording.snapshot.export import atomic_write, create_file

FILE = Path("out")


@pytest.mark.parametrize(("content", "overwrite"), [("old", True), ("", False)])
def test_a_file_that_was_readable_by_all_becomes_private(content, overwrite):
    FILE.write_text(content)
    FILE.chmod(0o644)
    create_file(FILE, overwrite).close()
    assert (FILE.stat().st_mode & 0o777, FILE.read_text()) == (0o600, "")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("content", ["", "theirs"])
def test_another_users_file_is_refused_and_left_alone(content):
    FILE.write_text(content)
    os.chown(FILE, 12345, 12345)
    with pytest.raises(GputopError, match="another user"):
        create_file(FILE, overwrite=True)
    with pytest.raises(GputopError, match="another user"), atomic_write(FILE, overwrite=True):
        pass
    assert FILE.read_text() == content


def test_a_draft_is_on_disk_before_it_replaces_the_file(monkeypatch):
    FILE.write_text("old")
    at_sync = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: at_sync.append((os.pread(descriptor, 9, 0), FILE.read_text())))
    with atomic_write(FILE, overwrite=True) as draft:
        draft.write_text("new")
    assert (at_sync, FILE.read_text()) == ([(b"new", "old")], "new")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_draft(number, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    code = (
        "import pathlib, signal; from gputop.recording.snapshot.export import atomic_write\n"
        f"with atomic_write(pathlib.Path('out')) as draft: signal.raise_signal({number:d})"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=folder).returncode == -number
    assert not list(folder.iterdir())
