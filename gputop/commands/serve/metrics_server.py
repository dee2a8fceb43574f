"""The HTTP server that answers scrapes of /metrics, on threads of its own."""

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

from gputop.commands.serve.page import CONTENT_TYPE
from gputop.errors import GputopError

CLIENT_TIMEOUT_S = 10  # a client that says nothing keeps its thread no longer
POLL_S = 0.5  # how often the server looks for a request to shut down


class _Handler(BaseHTTPRequestHandler):
    """Answers one HTTP request."""

    server: "MetricsServer"
    timeout = CLIENT_TIMEOUT_S

    def do_GET(self) -> None:
        """Send the metrics, compressed if the client accepts that, or 404 for any other path."""
        if self.path.partition("?")[0] not in ("/", "/metrics"):
            self.send_error(HTTPStatus.NOT_FOUND, explain="The metrics are at /metrics")
            return
        body = self.server.page()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", CONTENT_TYPE)
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing: a line for each scrape would fill the journal."""


class MetricsServer(socketserver.ThreadingTCPServer):
    """Serves one page of metrics. It is not based on `HTTPServer`, which asks DNS for its own name at start."""

    allow_reuse_address = daemon_threads = True
    page: Callable[[], bytes]

    def __init__(self, host: str, port: int) -> None:
        """Bind to the address, or raise a `GputopError` that says why that failed. Nothing is served until `start`."""
        try:
            self.address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            super().__init__(address[:2], _Handler)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            in_use = getattr(error, "errno", None) == errno.EADDRINUSE
            cause = "another program has that port" if in_use else getattr(error, "strerror", "that is not a host name")
            message = f"Cannot listen on {host} port {port}: {cause}. Choose another with --listen HOST:PORT."
            raise GputopError("cannot-listen", message) from None

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        if ":" in host:  # IPv6
            host = f"[{host}]"
        return f"http://{host}:{port}/metrics"

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback

    def start(self, page: Callable[[], bytes]) -> None:
        """Serve what `page` returns at each scrape, on a background thread, until `shutdown` is called."""
        self.page = page
        threading.Thread(target=self.serve_forever, args=[POLL_S], name="metrics", daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Print the traceback of an error in a request, unless it is only a client that hung up."""
        if not isinstance(sys.exc_info()[1], OSError):  # a client that hangs up is no news
            super().handle_error(request, client_address)
