import contextlib
import gzip
import shutil
import socket
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from gputop.cli.main import main
from gputop.collectors.web import Access, Endpoint, read_secret
from gputop.errors import GputopError


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers))
        status, headers, body = self.server.replies.pop(0) if len(self.server.replies) > 1 else self.server.replies[0]
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def answering():
    servers = []

    def start(*replies, tls=None):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.replies, server.asked, server.url = list(replies), [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def problem(call):
    with pytest.raises(GputopError) as raised:
        call()
    return raised.value


def test_a_redirect_is_followed_on_the_same_server_only_and_no_proxy_is_asked(answering, monkeypatch):
    other = answering((200, {}, b"other"))
    monkeypatch.setenv("http_proxy", other.url)
    server = answering(
        (302, {"Location": "/b"}, b""), (200, {}, b"here"), (302, {"Location": f"{other.url}/?key=k3y"}, b"")
    )
    endpoint = Endpoint(server.url, Access("t0ken"))
    assert endpoint.get("/a") == b"here"
    assert [headers["Authorization"] for _, headers in server.asked] == ["Bearer t0ken"] * 2
    message = str(problem(endpoint.get))
    assert other.url in message and "k3y" not in message and not other.asked


def test_a_reply_is_unpacked_within_the_limit_and_must_be_whole(answering):
    packed = {"Content-Encoding": "gzip"}
    replies = (200, packed, gzip.compress(bytes(1000))), (200, packed, gzip.compress(bytes(1001)))
    endpoint = Endpoint(answering(*replies, (200, {"Content-Length": 9}, b"half")).url, max_bytes=1000)
    assert endpoint.get() == bytes(1000)
    assert [problem(endpoint.get).code for _ in range(2)] == ["too-large", "bad-reply"]


def test_a_server_that_says_nothing_is_given_up():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as silent:
        assert problem(Endpoint(f"127.0.0.1:{silent.server_port}", timeout_s=0.05).get).code == "timeout"


def test_a_body_that_trickles_in_is_given_up_at_the_timeout(answering, monkeypatch):
    def trickle(handler):
        handler.send_response(200)
        handler.end_headers()
        with contextlib.suppress(OSError):
            for _ in range(500):
                handler.wfile.write(b"x")
                time.sleep(0.02)

    monkeypatch.setattr(Handler, "do_GET", trickle)
    assert problem(Endpoint(answering().url, timeout_s=0.3).get).code == "timeout"


def test_a_closed_port_is_unreachable_for_the_systems_reason():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}"
        error = problem(Endpoint(url).get)
    assert (error.code, str(error)) == ("unreachable", f"Cannot reach {url}: Connection refused.")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_trusts_the_ca_file_and_presents_the_client_certificate(answering):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key -out cert"
    subprocess.run([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile="cert")
    tls.load_cert_chain("cert", "key")
    tls.verify_mode = ssl.CERT_REQUIRED
    url = answering((200, {}, b"here"), tls=tls).url.replace("http", "https")
    assert Endpoint(url, Access(ca_file="cert", cert_file="cert", key_file="key")).get() == b"here"
    untrusted = problem(Endpoint(url).get)
    assert untrusted.code == "tls" and "is not trusted: self" in str(untrusted)
    assert problem(Endpoint(answering().url.replace("http", "https")).get).code == "tls"


def test_a_password_in_the_url_is_sent_and_never_shown(answering):
    server = answering((500, {}, b"got p@ss word and bWU6cEBzcyB3b3Jk \x1b[2J"))
    message = str(problem(Endpoint(server.url.replace("//", "//me:p%40ss%20word@")).get))
    assert server.asked[0][1]["Authorization"] == "Basic bWU6cEBzcyB3b3Jk"
    assert message == f"{server.url} answered HTTP 500 Internal Server Error: got *** and *** \\x1b[2J."


@pytest.mark.parametrize(
    "url", ["ftp://me:s3cret@127.0.0.1", "http://me:s3cret/x@127.0.0.1", "me:s3cret@127.0.0.1:x", ""]
)
def test_a_bad_url_is_refused_without_being_repeated(url):
    error = problem(lambda: Endpoint(url))
    assert error.code == "usage" and "s3cret" not in str(error)


def test_a_token_file_may_have_a_mark_and_a_line_end():
    Path("token").write_bytes(b"\xef\xbb\xbfabc.def\r\n")
    assert read_secret("token") == "abc.def"
    assert "s3cret" not in str(problem(lambda: read_secret("s3cret")))


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ((200, {}, b""), "an empty reply"),
        ((200, {}, b'{"status":"success","data":{"resultType":"vector","result":[]}}'), "has no GPU metrics"),
        ((200, {}, b'{"status":"success","data":{"result":[{"metric":{},"value":[]}]}}'), "other than Prometheus's"),
        ((200, {}, b"[1]"), "other than Prometheus's"),
        ((200, {"Content-Type": "text/html"}, b"<html>Sign in</html>"), "login page"),
        ((200, {}, b"# HELP DCGM_FI_DEV_GPU_UTIL x\n"), "not an exporter's"),
        ((404, {}, b"404 page not found"), "path prefix"),
        ((401, {}, b"t0ken-value"), "refused the credentials"),
        ((503, {}, b"Service Unavailable"), "HTTP 503"),
        ((422, {}, b'{"status":"error","error":"no room for t0ken-value"}'), "refused the query: no room for ***."),
    ],
)
@pytest.mark.parametrize("period", [(), ("--since", "1h")])
def test_prometheus_answering_wrongly_is_an_error_that_names_the_cause(
    answering, capsys, monkeypatch, reply, words, period
):
    monkeypatch.setenv("GPUTOP_PROMETHEUS_TOKEN", "t0ken-value")
    server = answering(reply)
    assert main(["advise", "--prometheus", f"{server.url}/mimir/api/v1/query", "--tenant", "ml", *period]) == 3
    out, err = capsys.readouterr()
    assert words in err and "t0ken" not in err and not out
    path, headers = server.asked[0]
    assert path.startswith("/mimir/api/v1/query?") and headers["X-Scope-OrgID"] == "ml"
