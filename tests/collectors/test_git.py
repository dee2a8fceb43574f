import os
import shutil
import subprocess
from pathlib import Path

import pytest

from gputop.collectors.jobs import processes
from gputop.collectors.jobs.git import CommitCache, commit_of
from gputop.samples import Placement

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git makes the repositories")


def git(*arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.run(command, check=True, capture_output=True, text=True, env=environment).stdout.strip()


@needs_git
def test_the_commit_is_the_one_that_git_names(monkeypatch):
    def agrees():
        return commit_of(os.getpid()) == git("rev-parse", "HEAD")

    git("init")
    assert commit_of(os.getpid()) is None
    git("commit", "--allow-empty", "-m", "one")
    Path("a/b").mkdir(parents=True)
    monkeypatch.chdir("a/b")
    assert agrees()
    git("pack-refs", "--all")
    assert agrees()
    git("worktree", "add", "-b", "tried/faster", "tree")
    monkeypatch.chdir("tree")
    git("commit", "--allow-empty", "-m", "two")
    assert agrees()
    git("checkout", "--detach", "HEAD~")
    assert agrees()


@pytest.mark.parametrize("head", ["ref: refs/../../secret", "ref: refs/../HEAD", "ref: refs/\0", "\x1b[2J", None])
def test_an_odd_repository_has_no_commit(head):
    Path(".git/refs").mkdir(parents=True)
    Path("secret").write_text("a password")
    if head is None:
        os.mkfifo(".git/HEAD")
    else:
        Path(".git/HEAD").write_text(head)
    assert commit_of(os.getpid()) is None and commit_of(2**31 - 1) is None


def test_a_job_keeps_the_commit_that_it_was_first_seen_at():
    Path(".git").mkdir()
    reader, placed = processes.ProcessReader(own_namespace=False), [Placement(os.getpid(), 0)]
    Path(".git/HEAD").write_text("a" * 40)
    reader.read([], placed)
    Path(".git/HEAD").write_text("b" * 40)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE):  # a new process makes it look at the job again
        assert {process.git_commit for process in reader.read([], placed).processes} == {"a" * 40}


@needs_git
def test_jobs_that_are_found_together_each_get_their_own_folders_commit():
    for name in "ab":
        git("init", name)
        git("-C", name, "commit", "--allow-empty", "-m", name)
    jobs, commits = [subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=name) for name in "aba"], CommitCache()
    found = [commits.commit_of(job.pid) for job in jobs]
    for job in jobs:
        job.communicate()
    assert found == [git("-C", name, "rev-parse", "HEAD") for name in "aba"]
