"""Many hosts on one thread. All are looked at a few times a second, which costs less than waking for each line."""

import asyncio
import random
import resource
from collections.abc import AsyncGenerator, Sequence

from gputop.collectors.ssh.child import Children
from gputop.collectors.ssh.clock import now_s
from gputop.collectors.ssh.link import LOGIN_WITHIN_S, Failure, Link, Narrow, Route
from gputop.recording.snapshot.fleet import MAX_HOSTS
from gputop.samples import Origin, Sample

LOOK_EVERY_S, LOOK_WHILE_LOGGING_IN_S = 0.2, 0.03
LOGINS_AT_ONCE = 8  # sshd, as on a jump host, begins to drop connections at 10 that have not logged in
LEAST_TURN_S, TURN_IN_LOGINS = 2, 3  # a host that does not answer holds up the rest for as long as three logins take
WORK_SLICE_S = 0.006  # so that keys are answered
REFUSALS_ENOUGH = 2
NOTES_KEPT = 10


class Pool:
    def __init__(self, origin: Origin, interval_s: float) -> None:
        self.origin, self.interval_s = origin._replace(fleet=True), interval_s
        self.notes: list[str] = []
        self.links: dict[str, Link] = {}
        self._dropped: list[Link] = []
        self._noted: set[str] = set()

    def add(self, name: str, routes: Sequence[Route], narrow: Narrow) -> None:
        self.links[name] = Link(name, routes, narrow, self.interval_s, now_s())

    def drop(self, name: str, reason: str) -> None:
        self._dropped.append(link := self.links.pop(name))
        link.tell("lost", reason, now_s())

    def note(self, name: str, text: str) -> None:
        """Once, however many hosts it is true of."""
        if text not in self._noted and len(self._noted) < NOTES_KEPT:
            self._noted.add(text)
            self.notes.append(f"{name}: {text}")

    async def samples(self) -> AsyncGenerator[list[Sample], None]:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * MAX_HOSTS)), hard))  # three pipes each
        children = Children()
        try:
            while True:
                is_busy = self._connect(children)
                yield await self._look(children)  # even if empty: the caller may have its own times to keep
                await asyncio.sleep(LOOK_WHILE_LOGGING_IN_S if is_busy else min(LOOK_EVERY_S, self.interval_s / 2))
        finally:
            children.close()

    def _connect(self, children: Children) -> bool:
        """Whether logins are under way."""
        time_s, links = now_s(), self.links.values()
        new = [link for link in links if link.feed and not link.feed.has_samples]
        due = [link for link in links if not link.feed and link.due_s <= time_s]
        if not (new or due):
            return False
        due.sort(key=lambda link: (link.failure is not None, random.random()))  # neighbours are often down together
        login_s = max((link.login_s for link in links if link.login_s is not None), default=LOGIN_WITHIN_S)
        turn_s = min(max(LEAST_TURN_S, TURN_IN_LOGINS * login_s), LOGIN_WITHIN_S)
        busy = sum(time_s - link.started_s < turn_s for link in new if link.feed and not link.feed.has_logged_in)
        if (refusal := self._common_refusal()) and (untried := [link for link in due if not link.failure]):
            for link in untried:
                link.spare(refusal, time_s)
            return True
        for link in due[: max(LOGINS_AT_ONCE - busy, 0)]:
            link.connect(children, time_s)
        return any(link.last.host.status == "connecting" for link in (*new, *due))

    def _common_refusal(self) -> Failure | None:
        """A jump host that refused the key, where no host has been got to, is not offered it for each of the rest."""
        links = self.links.values()
        if any(link.feed and link.feed.has_logged_in for link in links):
            return None
        refusals = [link.failure for link in links if link.failure and link.failure.is_on_the_way]
        return refusals[0] if len(refusals) >= REFUSALS_ENOUGH else None

    async def _look(self, children: Children) -> list[Sample]:
        news: list[Sample] = []
        while self._dropped:
            if (link := self._dropped.pop()).feed:
                children.end(link.feed.child)
            news += link.news
        children.reap()
        time_s = began_s = now_s()
        for link in list(self.links.values()):
            link.look(children, time_s)
            while link.notes:
                self.note(link.name, link.notes.pop())
            if link.news:
                if link.feed and link.feed.origin and link.feed.origin.simulated and not self.origin.simulated:
                    self.origin = self.origin._replace(simulated=True, about=link.feed.origin.about)
                news += link.news
                link.news = []
                if (time_s := now_s()) - began_s > WORK_SLICE_S:
                    await asyncio.sleep(0.001)
                    time_s = began_s = now_s()
        return sorted(news, key=lambda sample: sample.time_s)
