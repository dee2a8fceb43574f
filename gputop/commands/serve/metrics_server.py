"""/metrics over HTTP, on threads of its own."""

import errno
import gzip
import ipaddress
import socket
import socketserver
import sys
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from gputop.commands.serve.metrics import CONTENT_TYPE
from gputop.errors import GputopError

CLIENT_TIMEOUT_S = 10  # a client that says nothing keeps its thread no longer
POLL_S = 0.5


class _Handler(BaseHTTPRequestHandler):
    server: "MetricsServer"
    timeout = CLIENT_TIMEOUT_S

    def do_GET(self) -> None:
        if self.path.partition("?")[0] not in ("/", "/metrics"):
            return self.send_error(HTTPStatus.NOT_FOUND, explain="The metrics are at /metrics")
        body = self.server.page()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", CONTENT_TYPE)
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, 1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        return None

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each scrape would fill the journal."""


class MetricsServer(socketserver.ThreadingTCPServer):
    """Not http.server's own, which asks DNS for its name."""

    allow_reuse_address = daemon_threads = True
    page: Callable[[], bytes]

    def __init__(self, host: str, port: int) -> None:
        try:
            self.address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            super().__init__(address[:2], _Handler)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            in_use = getattr(error, "errno", None) == errno.EADDRINUSE
            cause = "another program has that port" if in_use else getattr(error, "strerror", "that is no host name")
            message = f"Cannot listen on {host} port {port}: {cause}. Choose another with --listen HOST:PORT."
            raise GputopError("cannot-listen", message) from None

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}/metrics"

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback

    def start(self, page: Callable[[], bytes]) -> None:
        """Until `shutdown`."""
        self.page = page
        threading.Thread(target=self.serve_forever, args=[POLL_S], name="metrics", daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError):  # a client that hangs up is no news
            super().handle_error(request, client_address)
