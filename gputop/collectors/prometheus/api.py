"""Prometheus's two query calls, which Mimir, Thanos and VictoriaMetrics have too."""

import json
import re
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar

from gputop.collectors.web import Endpoint, Reply
from gputop.errors import SourceError

T = TypeVar("T")
MOST_POINTS = 11_000  # of one series in one reply, in Prometheus
MOST_NOTES = 20
_API = re.compile(r"(?<!/)/(?:(api/v1)|api/v1/query(?:_range)?|graph|query|vmui)$")  # from a config or a browser
_TOO_MUCH = re.compile(r"too many|exceed|more than|limit|too large|timed out|deadline", re.IGNORECASE)
_OVERLOADED = ("too-large", "timeout")


class Series(NamedTuple):
    labels: dict[str, str]
    points: list[tuple[float, str]]


def base_url(url: str) -> str:
    address, mark, query = url.strip().partition("?")
    found = _API.search(address := address.rstrip("/"))
    is_page = found and not found[1]  # whose query is the page's own
    return _API.sub("", address) + ("" if is_page else mark + query)


def _series(part: dict[str, Any]) -> Any:
    """Called for each object of a reply as it is parsed, which also lets the screen's thread run meanwhile."""
    if "metric" not in part or not isinstance(part["metric"], dict):
        return part
    points = part.get("values") or ([part["value"]] if "value" in part else [])
    labels = {name: str(value) for name, value in part["metric"].items()}
    return Series(labels, [(round(float(time_s), 3), str(value)) for time_s, value in points])


class Api:
    def __init__(self, connect: Callable[[], Endpoint], notes: list[str]) -> None:
        self._connect, self._server, self._notes = connect, connect(), notes
        self._said: set[str] = set()
        self.shown = self._server.safe_url

    def say(self, note: str) -> None:
        if note not in self._said and len(self._said) < MOST_NOTES:
            self._said.add(note)
            self._notes.append(note)

    def now_s(self) -> float:
        """By the server's clock, which is that of its samples."""
        found = self._ask("query", query="vector(time())")
        return found[0].points[0][0] if found and found[0].points else round(time.time(), 3)

    def at(self, query: str, time_s: float) -> list[Series]:
        return self._ask("query", query=query, time=f"{time_s:.3f}")

    def stepped(self, query: str, first_s: float, last_s: float, step_s: float) -> list[Series]:
        return self._ask("query_range", query=query, start=f"{first_s:.3f}", end=f"{last_s:.3f}", step=f"{step_s:g}")

    def _ask(self, call: str, **query: str) -> list[Series]:
        try:
            return self._result(self._server.request(f"/api/v1/{call}", query))
        except SourceError as error:
            if error.code == "denied":  # Kubernetes replaces the file of a token every hour
                self._server = self._connect()
            raise

    def _result(self, reply: Reply) -> list[Series]:
        try:
            whole = json.loads(reply.body, object_hook=_series)
            if whole["status"] != "success":
                cause = self._server.sanitize(str(whole["error"]))
                code = "too-large" if _TOO_MUCH.search(cause) else "bad-reply"
                raise SourceError(code, f"{self.shown} refused the query: {cause}.")
            for warning in whole.get("warnings") or ():
                self.say(f"Prometheus warns: {self._server.sanitize(str(warning))}.")
            if whole.get("isPartial"):
                self.say("The server says that its answer is partial.")
            return [series for series in whole["data"]["result"] or () if isinstance(series, Series)]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise self._not_an_answer(reply) from None

    def _not_an_answer(self, reply: Reply) -> SourceError:
        if reply.status == HTTPStatus.NOT_FOUND or reply.body.startswith(b"# "):
            hint = "Give Prometheus's own address, with its path prefix if it has one, and not an exporter's."
            return SourceError("bad-reply", f"{self.shown} has no /api/v1/query. {hint}")
        if reply.status != HTTPStatus.OK:
            failure = self._server.status_error(reply)
            is_overload = reply.status == HTTPStatus.GATEWAY_TIMEOUT or _TOO_MUCH.search(
                str(failure).removeprefix(self.shown)
            )
            return (
                SourceError("too-large", str(failure))
                if is_overload and reply.status != HTTPStatus.TOO_MANY_REQUESTS
                else failure
            )
        if "html" in reply.content_type:
            hint = "If it is a login page, give --token-file or --basic-auth-file."
            return SourceError("denied", f"{self.shown} answered with a web page instead of data. {hint}")
        what = "something other than Prometheus's JSON" if reply.body.strip() else "an empty reply"
        return SourceError("bad-reply", f"{self.shown} answered with {what}.")


def in_parts(
    start_s: float, end_s: float, unit_s: float, units: int, fetch: Callable[[float, float], T]
) -> Iterator[T]:
    """Fetches that many units at a time, and half as many from whenever the server finds it too much."""
    while start_s < end_s:
        until_s = min(start_s + units * unit_s, end_s)
        try:
            part = fetch(start_s, until_s)
        except SourceError as error:
            if error.code not in _OVERLOADED:
                raise
            if until_s - start_s <= unit_s:
                raise SourceError(error.code, f"{error} Narrow it with --selector or --host.") from None
            units = max(round((until_s - start_s) / unit_s) // (2 if error.code == "too-large" else 8), 1)
        else:
            yield part
            start_s = until_s


def window(seconds: float) -> str:
    return f"[{max(round(1000 * seconds), 1)}ms]"
