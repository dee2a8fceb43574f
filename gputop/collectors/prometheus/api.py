"""A client for Prometheus's two query calls, which Mimir, Thanos and VictoriaMetrics have too."""

import json
import re
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from http.client import responses
from typing import Any, NamedTuple, TypeVar

from gputop.collectors.web import Endpoint, Reply
from gputop.errors import SourceError

T = TypeVar("T")
MAX_POINTS = 11_000  # Prometheus's limit for one series in one reply
MAX_NOTES = 20
# By the code of a query's error, how many times smaller the next query is. A timeout is slow to repeat.
_SHRINK_FACTORS = {"too-large": 2, "timeout": 8}
# What may follow the server's address in a URL that was copied from a config file or a browser.
_URL_SUFFIX = re.compile(r"(?<!/)/(?:(?P<api_root>api/v1)|api/v1/query(?:_range)?|graph|query|vmui)$")
_TOO_LARGE = re.compile(r"too many|exceed|more than|limit|too large|timed out|deadline", re.IGNORECASE)


class Series(NamedTuple):
    """One time series in a query's result."""

    labels: dict[str, str]
    points: list[tuple[float, str]]  # a time, and the value as text


def base_url(url: str) -> str:
    """Return the server's address from a URL that may name its API or one of its pages. A page's query is dropped."""
    address, question_mark, query = url.strip().partition("?")
    address = address.rstrip("/")
    suffix = _URL_SUFFIX.search(address)
    if suffix is None:
        return address + question_mark + query
    address = address[: suffix.start()]
    return address + question_mark + query if suffix["api_root"] else address


def _decode_series(json_object: dict[str, Any]) -> Any:
    """Turn a JSON object into a Series if it is one, or else return it unchanged.

    This is the JSON parser's hook. Calling back into Python also lets the screen's thread run during a long parse.
    """
    if not isinstance(json_object.get("metric"), dict):
        return json_object
    points = json_object.get("values") or []
    if not points and "value" in json_object:
        points = [json_object["value"]]
    labels = {name: str(value) for name, value in json_object["metric"].items()}
    return Series(labels, [(round(float(time_s), 3), str(value)) for time_s, value in points])


class PrometheusApi:
    """The query API of one Prometheus server. Its methods block, and raise a SourceError if a query fails."""

    def __init__(self, make_endpoint: Callable[[], Endpoint], notes: list[str]) -> None:
        """Prepare to query the server. Notes for the user are added to `notes`.

        `make_endpoint` is called again whenever the credentials are refused, to reload them.
        """
        self._make_endpoint = make_endpoint
        self._endpoint = make_endpoint()
        self._notes = notes
        self._added_notes: set[str] = set()
        self.safe_url = self._endpoint.safe_url

    def add_note(self, note: str) -> None:
        """Add a note for the user, unless it is a repeat or there are too many."""
        if note not in self._added_notes and len(self._added_notes) < MAX_NOTES:
            self._added_notes.add(note)
            self._notes.append(note)

    def now_s(self) -> float:
        """Return the Unix time by the server's clock, which dates its samples, or by the local one if it gives none."""
        result = self._call("query", query="vector(time())")
        if not result or not result[0].points:
            return round(time.time(), 3)
        time_s, _ = result[0].points[0]
        return time_s

    def query(self, query: str, time_s: float) -> list[Series]:
        """Evaluate PromQL at one time."""
        return self._call("query", query=query, time=f"{time_s:.3f}")

    def query_range(self, query: str, start_s: float, end_s: float, step_s: float) -> list[Series]:
        """Evaluate PromQL at each step from `start_s` to `end_s`."""
        return self._call("query_range", query=query, start=f"{start_s:.3f}", end=f"{end_s:.3f}", step=f"{step_s:g}")

    def _call(self, name: str, **parameters: str) -> list[Series]:
        """Call /api/v1/<name>, and return the series in its result."""
        try:
            return self._parse(self._endpoint.request(f"/api/v1/{name}", parameters))
        except SourceError as error:
            if error.code == "denied":  # read the token again for the next call: Kubernetes replaces it every hour
                self._endpoint = self._make_endpoint()
            raise

    def _parse(self, reply: Reply) -> list[Series]:
        """Return the series in a reply, and pass the server's warnings on as notes. Raise if it reports an error."""
        try:
            document = json.loads(reply.body, object_hook=_decode_series)
            if document["status"] != "success":
                cause = self._endpoint.sanitize(str(document["error"]))
                code = "too-large" if _TOO_LARGE.search(cause) else "bad-reply"
                raise SourceError(code, f"{self.safe_url} refused the query: {cause}.")
            for warning in document.get("warnings") or ():
                self.add_note(f"Prometheus warns: {self._endpoint.sanitize(str(warning))}.")
            if document.get("isPartial"):
                self.add_note("The server says that its answer is partial.")
            return [series for series in document["data"]["result"] or () if isinstance(series, Series)]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise self._malformed_reply_error(reply) from None

    def _malformed_reply_error(self, reply: Reply) -> SourceError:
        """Return the error for a reply that is not the API's JSON, with the likely cause."""
        is_metrics_page = reply.body.startswith(b"# ")
        if reply.status == HTTPStatus.NOT_FOUND or is_metrics_page:
            hint = "Give Prometheus's own address, with its path prefix if it has one, and not an exporter's."
            return SourceError("bad-reply", f"{self.safe_url} has no /api/v1/query. {hint}")
        if reply.status != HTTPStatus.OK:
            error = self._endpoint.status_error(reply)
            return SourceError("too-large", str(error)) if self._says_too_large(reply) else error
        if "html" in reply.content_type:
            hint = "If it is a login page, give --token-file or --basic-auth-file."
            return SourceError("denied", f"{self.safe_url} answered with a web page instead of data. {hint}")
        content = "something other than Prometheus's JSON" if reply.body.strip() else "an empty reply"
        return SourceError("bad-reply", f"{self.safe_url} answered with {content}.")

    def _says_too_large(self, reply: Reply) -> bool:
        """Return whether a failed reply, as from a proxy, suggests that a smaller query would succeed."""
        if reply.status == HTTPStatus.TOO_MANY_REQUESTS:  # more, smaller queries would make that worse
            return False
        servers_words = f"{responses.get(reply.status, '')} {self._endpoint.quote_body(reply)}"
        return reply.status == HTTPStatus.GATEWAY_TIMEOUT or bool(_TOO_LARGE.search(servers_words))


def fetch_in_chunks(
    start_s: float, end_s: float, step_s: float, steps_per_chunk: int, fetch: Callable[[float, float], T]
) -> Iterator[T]:
    """Cover a period with calls of `fetch(after_s, until_s)`, and yield their results.

    If the server finds a chunk too large or too slow, that chunk and all later ones are made smaller, down to one step.
    """
    while start_s < end_s:
        until_s = min(start_s + steps_per_chunk * step_s, end_s)
        try:
            chunk = fetch(start_s, until_s)
        except SourceError as error:
            if error.code not in _SHRINK_FACTORS:
                raise
            if until_s - start_s <= step_s:
                raise SourceError(error.code, f"{error} Narrow it with --selector or --host.") from None
            steps_tried = round((until_s - start_s) / step_s)
            steps_per_chunk = max(steps_tried // _SHRINK_FACTORS[error.code], 1)
        else:
            yield chunk
            start_s = until_s


def promql_range(seconds: float) -> str:
    """Return the suffix that makes a PromQL selector cover that many seconds, such as "[1500ms]"."""
    return f"[{max(round(1000 * seconds), 1)}ms]"
