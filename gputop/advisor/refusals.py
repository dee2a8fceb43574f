"""What to tell the user when a job's stacks cannot be read."""

from gputop.advisor.session.state import HostState
from gputop.samples.stacks import Refusal

_OR_RUN = "or start the job with `gputop run`, which needs no such right"
_CAUSES_AND_REMEDIES: dict[Refusal, str] = {
    "other-user": "the job is another user's. Run gputop as that user, or with sudo",
    "yama": "Yama lets only root trace a process. Run gputop with sudo, allow it with "
    f"`sudo sysctl kernel.yama.ptrace_scope=0`, {_OR_RUN}",
    "yama-strict": "Yama forbids all tracing until the next boot. Start the job with `gputop run`, which needs none",
    "container": "this container may not trace processes. Give it CAP_SYS_PTRACE (`docker run --cap-add SYS_PTRACE`), "
    + _OR_RUN,
    "protected": f"the process or a security policy forbids tracing it. Run gputop with sudo, {_OR_RUN}",
    "no-py-spy": "py-spy is not installed beside gputop. Install it with `pip install py-spy`",
    "unreadable": "py-spy failed on this Python. Upgrade py-spy, or start the job with `gputop run`",
}


def describe_refusal(refusal: Refusal) -> str:
    """Return two sentences: why stacks cannot be read, and what to do about it."""
    return f"Stacks cannot be read: {_CAUSES_AND_REMEDIES[refusal]}."


def refusal_notes(session: HostState) -> list[str]:
    """Return a note for each reason why the stacks of a shown job cannot be read."""
    profiles = [job.profile for job in session.all_jobs if job.profile and not job.profile.main and session.shows(job)]
    return list(dict.fromkeys(describe_refusal(profile.refusal) for profile in profiles if profile.refusal))
