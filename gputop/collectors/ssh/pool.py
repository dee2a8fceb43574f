"""Serve many hosts on one thread. All are polled a few times a second, which costs less than waking for each line."""

import asyncio
import random
import resource
from collections.abc import AsyncGenerator, Sequence

from gputop.collectors.ssh.child import Children
from gputop.collectors.ssh.clock import now_s
from gputop.collectors.ssh.link import SLOW_LOGIN_S, Failure, Link, Route, SampleFilter
from gputop.recording.snapshot.fleet import MAX_HOSTS
from gputop.samples import Origin, Sample

POLL_EVERY_S = 0.2
POLL_WHILE_CONNECTING_S = 0.03
LOGINS_AT_ONCE = 8  # sshd, as on a jump host, begins to drop connections at 10 that have not logged in
# A host that does not answer keeps its place among those for as long as this many logins take, or at least MIN_SLOT_S.
SLOT_IN_LOGINS = 3
MIN_SLOT_S = 2
WORK_SLICE_S = 0.006  # after this much work the event loop gets a turn, so that the screen answers keys
PAUSE_S = 0.001  # the length of that turn
JUMP_HOST_REFUSALS = 2  # after this many, the remaining hosts are not tried
FILES_PER_HOST = 4  # three pipes, and one to spare
MAX_NOTES = 10


class LinkPool:
    """A live source of samples from the hosts that are added to it."""

    def __init__(self, origin: Origin, interval_s: float) -> None:
        self.origin = origin._replace(fleet=True)
        self.interval_s = interval_s
        self.notes: list[str] = []
        self.links: dict[str, Link] = {}  # by the host's name
        self._removed: list[Link] = []  # whose connections are yet to be closed
        self._noted_texts: set[str] = set()

    def add(self, name: str, routes: Sequence[Route], narrow: SampleFilter) -> None:
        """Start to watch a host, by the first of the routes that works. `narrow` is applied to each of its samples."""
        self.links[name] = Link(name, routes, narrow, self.interval_s, now_s())

    def remove(self, name: str, reason: str) -> None:
        """Stop watching a host, because the watched work has left it. Its last sample says so, with the reason."""
        link = self.links.pop(name)
        link.set_status("lost", reason, now_s(), work_has_left=True)
        self._removed.append(link)

    def note(self, name: str, text: str) -> None:
        """Add a note for the user about a host. A text that is true of several hosts is noted only for the first."""
        if text not in self._noted_texts and len(self._noted_texts) < MAX_NOTES:
            self._noted_texts.add(text)
            self.notes.append(f"{name}: {text}")

    async def samples(self) -> AsyncGenerator[list[Sample], None]:
        """Yield each poll's new samples until closed. An empty list is yielded too, so the caller can keep time."""
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        needed = min(FILES_PER_HOST * MAX_HOSTS, hard_limit)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, needed), hard_limit))
        children = Children()
        try:
            while True:
                is_connecting = self._connect_due_links(children)
                yield await self._poll(children)
                await asyncio.sleep(
                    POLL_WHILE_CONNECTING_S if is_connecting else min(POLL_EVERY_S, self.interval_s / 2)
                )
        finally:
            children.close()

    def _connect_due_links(self, children: Children) -> bool:
        """Start the connections that are due, a few at a time. Return whether any host is on its first try."""
        time_s = now_s()
        starting = [link for link in self.links.values() if link.feed and not link.feed.has_samples]
        due = [link for link in self.links.values() if not link.feed and link.reconnect_s <= time_s]
        if due:
            if self._fail_if_jump_host_refuses(due, time_s):
                return True
            # Untried hosts go first. The order is otherwise random, because neighbours are often down together.
            due.sort(key=lambda link: (link.last_failure is not None, random.random()))
            for link in due[: self._free_login_slots(starting, time_s)]:
                link.connect(children, time_s)
        return any(link.last.host.status == "connecting" for link in (*starting, *due))

    def _free_login_slots(self, starting: list[Link], time_s: float) -> int:
        """Return how many more logins may begin, given that sshd drops connections if too many are logging in at once.

        A login stops counting against the limit once it has taken several times as long as the slowest one that worked,
        since its host is probably down.
        """
        durations_s = [link.first_login_took_s for link in self.links.values() if link.first_login_took_s is not None]
        counts_for_s = min(max(SLOT_IN_LOGINS * max(durations_s, default=SLOW_LOGIN_S), MIN_SLOT_S), SLOW_LOGIN_S)
        logging_in = [link for link in starting if link.feed and not link.feed.has_logged_in]
        taken = sum(time_s - link.connected_s < counts_for_s for link in logging_in)
        return max(LOGINS_AT_ONCE - taken, 0)

    def _fail_if_jump_host_refuses(self, due: list[Link], time_s: float) -> bool:
        """Fail the untried hosts among `due` if a jump host keeps refusing the key. Return whether any were failed."""
        untried = [link for link in due if link.last_failure is None]
        refusal = self._jump_host_refusal() if untried else None
        if refusal is None:
            return False
        for link in untried:
            link.fail_untried(refusal, time_s)
        return True

    def _jump_host_refusal(self) -> Failure | None:
        """Return the failure if a jump host seems to refuse the user's key, so that the other hosts need not try.

        That takes several refused logins, and no login that has worked.
        """
        if any(link.feed and link.feed.has_logged_in for link in self.links.values()):
            return None
        failures = (link.last_failure for link in self.links.values())
        refusals = [failure for failure in failures if failure and failure.refused_by_jump_host]
        return refusals[0] if len(refusals) >= JUMP_HOST_REFUSALS else None

    async def _poll(self, children: Children) -> list[Sample]:
        """Poll every host's connection, and return the new samples in order of time.

        This pauses every few milliseconds, so that the event loop can keep the screen responsive.
        """
        samples: list[Sample] = []
        while self._removed:
            link = self._removed.pop()
            if link.feed:
                children.end(link.feed.child)
            samples += link.new_samples
        children.reap()
        time_s = last_pause_s = now_s()
        for link in list(self.links.values()):
            link.poll(children, time_s)
            while link.notes:
                self.note(link.name, link.notes.pop())
            if not link.new_samples:
                continue
            self._adopt_simulated_origin(link)
            samples += link.new_samples
            link.new_samples = []
            time_s = now_s()
            if time_s - last_pause_s > WORK_SLICE_S:
                await asyncio.sleep(PAUSE_S)
                time_s = last_pause_s = now_s()
        return sorted(samples, key=lambda sample: sample.time_s)

    def _adopt_simulated_origin(self, link: Link) -> None:
        """Mark the whole pool's samples as simulated, if this is the first host to say that its GPUs are."""
        origin = link.feed.origin if link.feed else None
        if origin and origin.simulated and not self.origin.simulated:
            self.origin = self.origin._replace(simulated=True, about=origin.about)
