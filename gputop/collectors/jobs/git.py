"""Find the commit that is checked out in a process's working folder, by reading the files in .git.

git itself is not run: the folder may be another user's, and a repository's config can name commands to execute.
"""

import os
import re
import stat
import threading
from pathlib import Path

TIMEOUT_S = 1  # a network file system can hang for good
MAX_FILE_BYTES = 4096
MAX_PACKED_REFS_BYTES = 16 * 2**20
MAX_REF_DEPTH = 5  # how many links from one ref to another are followed, as in git
_LOCATION_LINKS = ("ns/mnt", "root", "cwd")  # in /proc/PID; together they identify the working folder
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class CommitCache:
    """Finds the commits of a batch of processes, reading a folder only once for all that share it and their user."""

    def __init__(self) -> None:
        self._commits: dict[object, str | None] = {}

    def commit_of(self, pid: int) -> str | None:
        """Return the commit of a process's working folder, from the cache if another process has the same one."""
        try:  # these links are read without touching the file system that they lead to
            key = os.stat(f"/proc/{pid}").st_uid, *(os.readlink(f"/proc/{pid}/{link}") for link in _LOCATION_LINKS)
        except OSError:
            return commit_of(pid)
        if key not in self._commits:
            self._commits[key] = commit_of(pid)
        return self._commits[key]


def commit_of(pid: int) -> str | None:
    """Return the commit of a process's working folder, or None if there is none or it cannot be read in time."""
    results: list[str | None] = []
    thread = threading.Thread(target=lambda: results.append(_find_commit(Path(f"/proc/{pid}"))), daemon=True)
    thread.start()
    thread.join(TIMEOUT_S)
    return results[0] if results else None


def _find_commit(proc_folder: Path) -> str | None:
    """Return the commit of the nearest repository at or above a process's working folder.

    All paths go through the process's folder in /proc, so that they mean what they do in its own container.
    """
    try:
        reader = _RepositoryReader(proc_folder / "root", proc_folder.stat().st_uid)
        folder = proc_folder / "cwd"
        for _ in folder.readlink().parts:
            if (folder / ".git").exists():
                return reader.head_commit(folder)
            folder /= ".."
    except (OSError, ValueError):
        pass
    return None


class _RepositoryReader:
    """Reads git's files as a process would, given its root folder and its user."""

    def __init__(self, root: Path, uid: int) -> None:
        self._root, self._uid = root, uid

    def head_commit(self, work_tree: Path) -> str | None:
        """Return the hash that HEAD leads to, or None if it leads to none."""
        git_dir = work_tree / ".git"
        if not git_dir.is_dir():  # in a worktree or a submodule, it is a file that names the real folder
            git_dir = self._resolve(work_tree, self._read(git_dir).removeprefix("gitdir: "))
        common_dir = self._resolve(git_dir, self._read(git_dir / "commondir"))
        target = self._read(git_dir / "HEAD")
        for _ in range(MAX_REF_DEPTH):
            if target.startswith("ref: refs/"):
                ref = target.removeprefix("ref: ")
                target = self._read(git_dir / ref) or self._read(common_dir / ref) or self._packed_ref(common_dir, ref)
        return target if _COMMIT.fullmatch(target) else None

    def _resolve(self, base: Path, path: str) -> Path:
        """Resolve a path from one of git's files: against the process's root if it is absolute, or else `base`."""
        return self._root / path.lstrip("/") if path.startswith("/") else base / path

    def _packed_ref(self, git_dir: Path, ref: str) -> str:
        """Return the hash that the file packed-refs gives for a ref, or "" if it gives none."""
        packed_refs = self._read(git_dir / "packed-refs", MAX_PACKED_REFS_BYTES)
        match = re.search(rf"^(\w+) {re.escape(ref)}$", packed_refs, re.MULTILINE)
        return match[1] if match else ""

    def _read(self, path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
        """Return a regular file's text, or "" if there is no such file or the process's user could not read it.

        The second check keeps a gputop that runs as root from being made to fetch secrets for another user.
        """
        if not path.is_file():
            return ""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            user_may_read = self._uid in (0, status.st_uid, os.geteuid()) or status.st_mode & stat.S_IROTH
            return os.fsdecode(file.read(max_bytes) or b"").strip() if user_may_read else ""
