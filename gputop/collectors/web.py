"""Read from one HTTP server that the user named.

No other host is contacted, not even a proxy. A reply is limited in size and time, and no error holds a secret.
"""

import base64
import gzip
import io
import re
import ssl
import time
import zlib
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, parse_qsl, unquote, urlencode, urljoin, urlsplit

import httpx2

from gputop import __version__
from gputop.errors import GputopError, SourceError
from gputop.privacy.redact import MASK, mask_text, printable

TIMEOUT_S = 10.0
MAX_BYTES = 64 * 2**20
MAX_REDIRECTS = 3
MAX_ERROR_BODY_BYTES = 2**16  # of a failed reply, that are searched for secrets before the start is quoted
MAX_QUOTED_CHARS = 300
MIN_SECRET_CHARS = 4  # masking a shorter secret would garble the message, and so give the secret away
DEFAULT_PORTS = {"http": 80, "https": 443}
_HEADER_NAME = re.compile(r"[\w-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[ -~]+")


@dataclass(frozen=True, repr=False)
class Access:
    """The credentials, TLS files and extra headers for a server.

    `token` takes precedence over `basic`, which is USER:PASSWORD, and that over a user and password in the URL.
    """

    token: str | None = None
    basic: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


class Reply(NamedTuple):
    """A server's whole answer, with the body decompressed."""

    status: int
    content_type: str
    body: bytes
    redirects_to: str | None = None


def read_secret(path: str) -> str:
    """Return the token or password that a file holds, or raise a GputopError if it is unreadable or empty."""
    try:
        secret = Path(path).expanduser().read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        # The name is left out: it may be the secret itself, given in the place of its file.
        cause = error.strerror if isinstance(error, OSError) else "it is not text"
        raise GputopError("bad-file", f"Cannot read the file with the token or password: {cause}.") from None
    if not secret:
        raise GputopError("bad-file", f"{printable(path)} is empty. It should hold the token or password.")
    return secret


class Endpoint:
    """A URL on one server, with the credentials for it. Its methods block, and may be called from several threads.

    They raise a SourceError with one of the codes unreachable, timeout, tls, denied, too-large and bad-reply.
    """

    def __init__(
        self, url: str, access: Access | None = None, timeout_s: float = TIMEOUT_S, max_bytes: int = MAX_BYTES
    ) -> None:
        access, parts = access or Access(), _parse_url(url)
        login_in_url = f"{unquote(parts.username)}:{unquote(parts.password or '')}" if parts.username else None
        authorization, secrets = _authorization(access.token, access.basic or login_in_url)
        self._headers = _request_headers({**authorization, **access.headers})
        secrets += [*access.headers.values(), *(value for _, value in parse_qsl(parts.query))]
        maskable = [secret for secret in secrets if len(secret) >= MIN_SECRET_CHARS]
        self._secrets = sorted(maskable, key=len, reverse=True)  # the longest first, since it may contain another
        self._url = parts._replace(netloc=_host_and_port(parts), fragment="")
        self._timeout_s, self._max_bytes = timeout_s, max_bytes
        # For plain HTTP an empty context keeps httpx from loading the system's certificates at each request.
        self._tls = _tls_context(access) if parts.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # Without the credentials and the query, so that it can be printed and stored.
        self.safe_url = printable(f"{parts.scheme}://{self._url.netloc}{parts.path.rstrip('/')}")

    def get(self, path: str = "", query: Mapping[str, str] | None = None) -> bytes:
        """Return the body of the reply to `request`, or raise a SourceError unless its status is 200."""
        reply = self.request(path, query)
        if reply.status != HTTPStatus.OK:
            raise self.status_error(reply)
        return reply.body

    def request(self, path: str = "", query: Mapping[str, str] | None = None) -> Reply:
        """GET the URL with `path` and `query` added to its own, following redirects on the same server.

        Return the reply whatever its status, but raise a SourceError for 401 and 403.
        """
        full_path = self._url.path.rstrip("/") + path if path else self._url.path
        full_query = "&".join(filter(None, (self._url.query, urlencode(query or {}))))
        url = self._url._replace(path=full_path, query=full_query).geturl()
        for _ in range(MAX_REDIRECTS + 1):
            reply = self._send(url)
            if reply.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                problem = "refused the credentials" if "Authorization" in self._headers else "asks for credentials"
                raise SourceError("denied", f"{self.safe_url} {problem} (HTTP {reply.status}).")
            if not reply.redirects_to:
                return reply
            url = self._redirect_url(url, reply.redirects_to)
        raise SourceError("bad-reply", f"{self.safe_url} redirects in a circle.")

    def status_error(self, reply: Reply) -> SourceError:
        """Return the error for a reply with an unexpected status."""
        message = f"{self.safe_url} answered HTTP {reply.status} {httpx2.codes.get_reason_phrase(reply.status)}".strip()
        if quote := self.quote_body(reply):
            message += f": {quote}"
        return SourceError("bad-reply", f"{message}.")

    def quote_body(self, reply: Reply) -> str:
        """Return the start of a reply's body, fit for a message, or "" if it is a web page."""
        if "html" in reply.content_type:
            return ""
        return self.sanitize(reply.body[:MAX_ERROR_BODY_BYTES].decode(errors="replace"))

    def sanitize(self, text: str) -> str:
        """Return a server's text as one short, printable line, with any secret that it echoes masked."""
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return printable(mask_text(" ".join(text.split()))[:MAX_QUOTED_CHARS]).rstrip(".")

    def _redirect_url(self, from_url: str, location: str) -> str:
        """Return the URL that a Location header leads to, or raise a SourceError if it is not on this server."""
        try:
            target = _parse_url(urljoin(from_url, location))
        except (GputopError, ValueError):
            message = f"{self.safe_url} redirects to something that is not a web address."
            raise SourceError("bad-reply", message) from None
        if _origin(target) != _origin(self._url):
            elsewhere = self.sanitize(f"{target.scheme}://{_host_and_port(target)}")
            advice = "If that is a login page, give a token; if it is the server, name it instead"
            raise SourceError("denied", f"{self.safe_url} redirects to {elsewhere}, which is not followed. {advice}.")
        return self._url._replace(path=target.path, query=target.query).geturl()

    def _send(self, url: str) -> Reply:
        """Make one GET request on a connection of its own, and read the whole reply.

        This uses httpx's transport without its Client, and so has no proxies, cookies, redirects or log of URLs.
        """
        deadline = time.monotonic() + self._timeout_s
        timeouts = {"timeout": httpx2.Timeout(self._timeout_s).as_dict()}
        try:
            request = httpx2.Request("GET", url, headers=self._headers, extensions=timeouts)
            with (
                httpx2.HTTPTransport(verify=self._tls) as transport,
                closing(transport.handle_request(request)) as response,
            ):
                content_type = response.headers.get("Content-Type", "").lower()
                location = response.headers["Location"] if response.has_redirect_location else None
                return Reply(response.status_code, content_type, self._read_body(response, deadline), location)
        except httpx2.TimeoutException:
            raise SourceError("timeout", f"{self.safe_url} did not answer within {self._timeout_s:g} s.") from None
        except (httpx2.ProtocolError, EOFError, zlib.error, gzip.BadGzipFile):
            raise SourceError("bad-reply", f"The reply of {self.safe_url} broke off, or is not HTTP.") from None
        except (httpx2.TransportError, httpx2.InvalidURL, UnicodeError) as error:
            raise self._connection_error(_underlying_os_error(error) or error) from None

    def _read_body(self, response: httpx2.Response, deadline: float) -> bytes:
        """Return the decompressed body. Raise if it is too large, or is still arriving at the monotonic `deadline`.

        The body is decompressed here rather than by httpx, so that the limits hold both before and after.
        """
        received = bytearray()
        for chunk in response.iter_raw():
            received += chunk
            self._check_size(received)
            if time.monotonic() > deadline:
                raise httpx2.ReadTimeout("the body took too long")
        if response.headers.get("Content-Encoding") != "gzip":
            return bytes(received)
        body = gzip.GzipFile(fileobj=io.BytesIO(received)).read(self._max_bytes + 1)
        self._check_size(body)
        return body

    def _check_size(self, body: bytes | bytearray) -> None:
        """Raise a SourceError if the body is over the size limit."""
        if len(body) > self._max_bytes:
            raise SourceError("too-large", f"The reply of {self.safe_url} is over {self._max_bytes / 2**20:g} MiB.")

    def _connection_error(self, cause: BaseException) -> SourceError:
        """Return the error to show for a connection that failed, in TLS or before it."""
        if isinstance(cause, ssl.SSLCertVerificationError):
            problem = f"The certificate of {self.safe_url} is not trusted: {self.sanitize(cause.verify_message)}."
            return SourceError("tls", f"{problem} Give the file of the authority that signed it.")
        if isinstance(cause, ssl.SSLError):
            reason = (cause.reason or "no reason given").lower().replace("_", " ")
            return SourceError("tls", f"TLS with {self.safe_url} failed: {reason}.")
        reason = self.sanitize(getattr(cause, "strerror", None) or str(cause))
        return SourceError("unreachable", f"Cannot reach {self.safe_url}: {reason}.")


def _underlying_os_error(error: BaseException | None) -> OSError | None:
    """Return the socket or TLS error that httpx wrapped in `error`, if there is one."""
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error


def _parse_url(url: str) -> SplitResult:
    """Split an HTTP or HTTPS URL. Without a scheme it is plain HTTP.

    The error for a malformed URL does not repeat it, because a password in it could not be found to be masked.
    """
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        # An unescaped / ? or # in a password ends the host part early, and leaves the @ after it.
        has_split_password = "@" not in parts.netloc and "@" in parts.path + parts.query + parts.fragment
        has_valid_host = parts.hostname and " " not in parts.hostname and parts.port != 0
        if parts.scheme in DEFAULT_PORTS and has_valid_host and not has_split_password:
            return parts
    except ValueError:
        pass
    form = "http://HOST:PORT/PATH or https://..., with any / ? # in a password percent-encoded"
    raise GputopError("usage", f"That is not a web address. Write {form}.")


def _host_and_port(url: SplitResult) -> str:
    """Return the URL's host and port as written, without a user or password."""
    return url.netloc.rpartition("@")[2]


def _origin(url: SplitResult) -> tuple[str, str | None, int]:
    """Return the scheme, host and port, which together identify a server."""
    return url.scheme, url.hostname, url.port or DEFAULT_PORTS[url.scheme]


def _authorization(token: str | None, basic: str | None) -> tuple[dict[str, str], list[str]]:
    """Return the Authorization header, if any, and each form of its secret that must be masked in messages."""
    if token:
        token = token.strip().removeprefix("Bearer ")
        return {"Authorization": f"Bearer {token}"}, [token]
    if not basic:
        return {}, []
    if ":" not in basic:
        raise GputopError("usage", "Basic authentication needs USER:PASSWORD.")
    user, _, password = basic.partition(":")
    encoded = base64.b64encode(basic.encode(errors="surrogateescape")).decode()
    return {"Authorization": f"Basic {encoded}"}, [encoded, password or user]


def _request_headers(extra: Mapping[str, str]) -> dict[str, str]:
    """Return gputop's own headers with the `extra` ones. Raise a GputopError for one that HTTP cannot carry."""
    headers = {"User-Agent": f"gputop/{__version__}", "Accept-Encoding": "gzip"}
    for name, value in extra.items():
        if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
            raise GputopError("usage", "A token or header must be one line of ASCII.")
        headers[name] = value.strip()
    return headers


def _tls_context(access: Access) -> ssl.SSLContext:
    """Return a context that trusts the CA file, or else the system's, and presents the client certificate if given."""
    file_being_loaded = access.ca_file
    try:
        context = ssl.create_default_context(cafile=access.ca_file)
        if access.cert_file:
            file_being_loaded = access.cert_file
            context.load_cert_chain(access.cert_file, access.key_file, password="")  # "", so that it never prompts
    except OSError as error:
        cause = "it is not in PEM form, or its key is missing" if isinstance(error, ssl.SSLError) else error.strerror
        message = f"Cannot use the certificate {printable(file_being_loaded or '')}: {cause}."
        raise GputopError("bad-file", message) from None
    return context
