"""One HTTP server that the user named. No other is contacted, not even a proxy, and no error holds a secret."""

import base64
import gzip
import http.client
import io
import re
import ssl
import time
import zlib
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlencode, urljoin, urlsplit

from gputop import __version__
from gputop.errors import GputopError, SourceError
from gputop.privacy.redact import MASK, mask_text, printable

TIMEOUT_S = 10.0
MOST_BYTES = 64 << 20
MOST_REDIRECTS = 3
MOST_QUOTED = 300  # characters of a server's own words
SHORTEST_SECRET = 4  # masking a shorter one would garble the message, and so spell it out
PORTS = {"http": 80, "https": 443}
REDIRECTS = (301, 302, 303, 307, 308)
_HEADER_NAME = re.compile(r"[\w-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[ -~]+")


@dataclass(frozen=True, repr=False)
class Access:
    """A token comes before `basic`, which is USER:PASSWORD, and that before the URL's own user part."""

    token: str | None = None
    basic: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


class Reply(NamedTuple):
    status: int
    content_type: str
    body: bytes


def read_secret(path: str) -> str:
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
    """Its methods block, and may be called from several threads.

    A SourceError has one of the codes unreachable, timeout, tls, denied, too-large and bad-reply.
    """

    def __init__(
        self, url: str, access: Access | None = None, timeout_s: float = TIMEOUT_S, most_bytes: int = MOST_BYTES
    ) -> None:
        access, parts = access or Access(), _split(url)
        in_url = f"{unquote(parts.username)}:{unquote(parts.password or '')}" if parts.username else None
        authorization, secrets = _authorization(access.token, access.basic or in_url)
        self._parts = parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="")
        self._headers = {"User-Agent": f"gputop/{__version__}", "Accept-Encoding": "gzip", **authorization}
        self._headers |= access.headers
        if not all(_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(v) for name, v in self._headers.items()):
            raise GputopError("usage", "A token or header must be one line of ASCII.")
        secrets += [*access.headers.values(), *(value for _, value in parse_qsl(parts.query))]
        self._secrets = sorted((each for each in secrets if len(each) >= SHORTEST_SECRET), key=len, reverse=True)
        self._timeout_s, self._most_bytes = timeout_s, most_bytes
        self._tls = _tls(access) if parts.scheme == "https" else None
        self.path = parts.path.rstrip("/")
        self.shown = printable(f"{parts.scheme}://{self._parts.netloc}{self.path}")  # safe to print and to store

    def get(self, path: str = "", query: Mapping[str, str] | None = None) -> bytes:
        """The body of a reply that is a success. `path` is added to the URL's own."""
        reply = self.request(path, query)
        if reply.status != http.client.OK:
            raise self.failure(reply)
        return reply.body

    def request(self, path: str = "", query: Mapping[str, str] | None = None) -> Reply:
        """A reply of any status, but for a refusal of the credentials."""
        asked = "&".join(filter(None, (self._parts.query, urlencode(query or {}))))
        target = self._parts._replace(path=self.path + path if path else self._parts.path, query=asked)
        for _ in range(MOST_REDIRECTS + 1):
            reply, location = self._exchange(target)
            if reply.status in (http.client.UNAUTHORIZED, http.client.FORBIDDEN):
                problem = "refused the credentials" if "Authorization" in self._headers else "asks for credentials"
                raise SourceError("denied", f"{self.shown} {problem} (HTTP {reply.status}).")
            if reply.status not in REDIRECTS or not location:
                return reply
            target = self._redirected(target, location)
        raise SourceError("bad-reply", f"{self.shown} redirects in a circle.")

    def failure(self, reply: Reply) -> SourceError:
        said = "" if "html" in reply.content_type else self.quoted(reply.body[: 1 << 16].decode(errors="replace"))
        status = f"HTTP {reply.status} {http.client.responses.get(reply.status, '')}".rstrip()
        return SourceError("bad-reply", f"{self.shown} answered {status}{f': {said}' if said else ''}.")

    def quoted(self, text: str) -> str:
        """The server's words, fit for a message: it may echo what it was sent."""
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return printable(mask_text(" ".join(text.split()))[:MOST_QUOTED]).rstrip(".")

    def _redirected(self, source: SplitResult, location: str) -> SplitResult:
        try:
            target = _split(urljoin(source.geturl(), location))
        except (GputopError, ValueError):
            raise SourceError("bad-reply", f"{self.shown} redirects to something that is not a web address.") from None
        if _server(target) != _server(source):
            elsewhere = self.quoted(f"{target.scheme}://{target.netloc.rpartition('@')[2]}")
            advice = "If that is a login page, give a token; if it is the server, name it instead"
            raise SourceError("denied", f"{self.shown} redirects to {elsewhere}, which is not followed. {advice}.")
        return target

    def _exchange(self, target: SplitResult) -> tuple[Reply, str | None]:
        (_, host, port), deadline = _server(target), time.monotonic() + self._timeout_s
        selector = quote(target._replace(scheme="", netloc="", fragment="").geturl() or "/", safe="%/?&=+:,;@~*")
        try:
            connection = (
                http.client.HTTPSConnection(host, port, timeout=self._timeout_s, context=self._tls)
                if self._tls
                else http.client.HTTPConnection(host, port, timeout=self._timeout_s)
            )
            with closing(connection):
                connection.request("GET", selector, headers=self._headers)
                with connection.getresponse() as response:
                    reply = Reply(response.status, response.headers.get_content_type(), self._body(response, deadline))
                    return reply, response.getheader("Location")
        except TimeoutError:
            raise SourceError("timeout", f"{self.shown} did not answer within {self._timeout_s:g} s.") from None
        except ssl.SSLCertVerificationError as error:
            cause = f"The certificate of {self.shown} is not trusted: {self.quoted(error.verify_message)}."
            raise SourceError("tls", f"{cause} Give the file of the authority that signed it.") from None
        except ssl.SSLError as error:
            cause = (error.reason or "no reason given").lower().replace("_", " ")
            raise SourceError("tls", f"TLS with {self.shown} failed: {cause}.") from None
        except (http.client.HTTPException, EOFError, zlib.error, gzip.BadGzipFile):
            raise SourceError("bad-reply", f"The reply of {self.shown} broke off, or is not HTTP.") from None
        except (OSError, UnicodeError) as error:
            cause = self.quoted(getattr(error, "strerror", None) or str(error))
            raise SourceError("unreachable", f"Cannot reach {self.shown}: {cause}.") from None

    def _body(self, response: http.client.HTTPResponse, deadline: float) -> bytes:
        received = bytearray()
        while len(received) <= self._most_bytes and (piece := response.read1(1 << 18)):
            received += piece
            if time.monotonic() > deadline:
                raise TimeoutError
        body = bytes(received)
        if len(body) <= self._most_bytes:
            if response.length:
                raise EOFError
            if response.getheader("Content-Encoding") == "gzip":
                body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(self._most_bytes + 1)
        if len(body) > self._most_bytes:
            raise SourceError("too-large", f"The reply of {self.shown} is over {self._most_bytes / 2**20:g} MiB.")
        return body


def _split(url: str) -> SplitResult:
    """Without a scheme it is plain HTTP. A wrong one is not repeated: no password can be found in it to mask."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        is_whole = "@" not in parts.path + parts.query + parts.fragment or parts.netloc.count("@") > 0
        if parts.scheme in PORTS and parts.hostname and parts.port != 0 and is_whole and " " not in parts.hostname:
            return parts
    except ValueError:
        pass
    form = "http://HOST:PORT/PATH or https://..., with any / ? # in a password percent-encoded"
    raise GputopError("usage", f"That is not a web address. Write {form}.")


def _server(parts: SplitResult) -> tuple[str, str, int]:
    return parts.scheme, parts.hostname or "", parts.port or PORTS[parts.scheme]


def _authorization(token: str | None, basic: str | None) -> tuple[dict[str, str], list[str]]:
    """The header, and every form of the secret in it."""
    if token:
        token = token.strip().removeprefix("Bearer ")
        return {"Authorization": f"Bearer {token}"}, [token]
    if basic:
        if ":" not in basic:
            raise GputopError("usage", "Basic authentication needs USER:PASSWORD.")
        (user, _, password), encoded = basic.partition(":"), base64.b64encode(basic.encode(errors="surrogateescape"))
        return {"Authorization": f"Basic {encoded.decode()}"}, [encoded.decode(), password or user]
    return {}, []


def _tls(access: Access) -> ssl.SSLContext:
    path = access.ca_file
    try:
        context = ssl.create_default_context(cafile=path)
        if path := access.cert_file:
            context.load_cert_chain(path, access.key_file, password="")
    except OSError as error:
        cause = "it is not in PEM form, or its key is missing" if isinstance(error, ssl.SSLError) else error.strerror
        raise GputopError("bad-file", f"Cannot use the certificate {printable(path or '')}: {cause}.") from None
    return context
