"""The commit that a process's working folder has checked out, from the files in .git.

git itself is not run: the folder may be another user's, and a repository's config can name commands to execute.
"""

import os
import re
import stat
import threading
from pathlib import Path

WAIT_S = 1  # a network file system can hang for good
MAX_PACKED_REFS_BYTES = 16 * 2**20
MAX_LINKS = 5  # from one ref to another, as in git
_PLACE = ("ns/mnt", "root", "cwd")
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class Commits:
    """For processes that are found together. A folder is read once for all that see it alike, as a sweep's do."""

    def __init__(self) -> None:
        self._read: dict[object, str | None] = {}

    def of(self, pid: int) -> str | None:
        try:  # these links are read without touching the file system that they lead to
            place = os.stat(f"/proc/{pid}").st_uid, *(os.readlink(f"/proc/{pid}/{link}") for link in _PLACE)
        except OSError:
            return commit_of(pid)
        if place not in self._read:
            self._read[place] = commit_of(pid)
        return self._read[place]


def commit_of(pid: int) -> str | None:
    found: list[str | None] = []
    thread = threading.Thread(target=lambda: found.append(_commit_of(Path(f"/proc/{pid}"))), daemon=True)
    thread.start()
    thread.join(WAIT_S)
    return found[0] if found else None


def _commit_of(process: Path) -> str | None:
    """Paths go through /proc, so that they mean what they do in the process's own container."""
    try:
        files, folder = _Files(process / "root", process.stat().st_uid), process / "cwd"
        for _ in folder.readlink().parts:
            if (folder / ".git").exists():
                return files.head(folder)
            folder /= ".."
    except (OSError, ValueError):
        pass
    return None


class _Files:
    def __init__(self, root: Path, uid: int) -> None:
        self._root, self._uid = root, uid

    def head(self, folder: Path) -> str | None:
        own = folder / ".git"
        if not own.is_dir():  # a worktree or a submodule
            own = self._follow(folder, self._text(own).removeprefix("gitdir: "))
        shared = self._follow(own, self._text(own / "commondir"))
        value = self._text(own / "HEAD")
        for _ in range(MAX_LINKS):
            if value.startswith("ref: refs/"):
                name = value.removeprefix("ref: ")
                value = self._text(own / name) or self._text(shared / name) or self._packed(shared, name)
        return value if _COMMIT.fullmatch(value) else None

    def _follow(self, base: Path, path: str) -> Path:
        return self._root / path.lstrip("/") if path.startswith("/") else base / path

    def _packed(self, folder: Path, name: str) -> str:
        refs = self._text(folder / "packed-refs", MAX_PACKED_REFS_BYTES)
        found = re.search(rf"^(\w+) {re.escape(name)}$", refs, re.MULTILINE)
        return found[1] if found else ""

    def _text(self, path: Path, most_bytes: int = 4096) -> str:
        """Empty unless it is a plain file that the process could read: root must not fetch secrets for it."""
        if not path.is_file():
            return ""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            is_open_to_it = self._uid in (0, status.st_uid, os.geteuid()) or status.st_mode & stat.S_IROTH
            return os.fsdecode(file.read(most_bytes) or b"").strip() if is_open_to_it else ""
