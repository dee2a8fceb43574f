"""--server-metrics against a simulated server on loopback."""

import asyncio
import gzip
import json
import os
import socket
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from gputop.cli.main import main
from gputop.collectors.servers import scraping
from gputop.collectors.servers.owner import find_listener
from gputop.samples import Host, Sample
from tests.fake_server import LOADS, Model, in_real_time, serving
from tests.support import report, rig


def healthy(dialect="vllm"):
    return in_real_time(Model(**LOADS["healthy"]), dialect, lead_s=5)


def test_the_rigs_vllm_gets_its_metrics_and_no_password_is_kept():
    sent, page = set(), healthy()

    def answer(path, headers):
        sent.add(headers["Authorization"])
        return page(path, headers)

    with serving(answer) as url, serving(healthy("sglang")) as other:
        urls = f"{url.replace('//', '//me:hunter22@')}/v1,{other}"
        flags = "--duration", 1.5, "--interval", 0.5, "--export", "run.jsonl.gz"
        found = report("--server-metrics", urls, *flags, under=rig("server-idle"))
    (job,), (own, unplaced) = found["jobs"], found["servers"]
    assert job["server"] == own and own["url"] == f"{url}/metrics" and own["now"]["output_tokens_per_s"] > 0
    assert (unplaced["engine"], unplaced["job"]) == ("SGLang", None)
    assert sent == {"Basic bWU6aHVudGVyMjI="}
    assert "hunter22" not in json.dumps(found) + gzip.decompress(Path("run.jsonl.gz").read_bytes()).decode()


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ((404, "Not Found"), "--enable-metrics"),
        ("<html>Hello</html>", "no metrics of vLLM or SGLang"),
        ("node_load1 0.5\n", "no metrics of vLLM or SGLang"),
        ('vllm:num_requests_running{model_name="m"} many\n', "text format"),
        ((401, ""), "credentials"),
        ((503, "loading"), "HTTP 503"),
    ],
)
def test_a_page_that_is_not_such_metrics_is_a_clear_error(reply, words, capsys):
    with serving(lambda *_: reply) as url:
        assert main(["--server-metrics", url, "--json"]) == 3
    assert words in json.loads(capsys.readouterr().out)["error"]["message"]


def test_a_server_that_is_not_there_is_named_with_the_cause(capsys):
    with socket.socket() as taken:  # bound, and not listening
        taken.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert main(["--server-metrics", address]) == 3
    assert capsys.readouterr().err == f"gputop: Cannot reach http://{address}/metrics: Connection refused.\n"


def test_the_flag_is_refused_where_it_would_do_nothing(capsys):
    assert main(["--demo", "--server-metrics", "server.invalid"]) == 2
    assert "--server-metrics is for" in capsys.readouterr().err


def test_a_frozen_or_failing_server_is_stale_holds_up_no_sample_and_comes_back(monkeypatch):
    monkeypatch.setattr(scraping, "MIN_INTERVAL_S", 0.05)
    monkeypatch.setattr(scraping, "MAX_INTERVAL_S", 0.05)
    monkeypatch.setattr(scraping, "LATE_S", 0.2)
    thawed, failing, page = threading.Event(), threading.Event(), healthy()

    def answer(*request):
        thawed.wait()
        return (500, "") if failing.is_set() else page(*request)

    def wait_for(words):
        for _ in range(500):
            (server,) = servers.add_to(Sample(time.time(), Host())).servers
            if words in (server.counts.reason or "answers"):
                return server
            time.sleep(0.02)
        raise AssertionError(server)

    thawed.set()
    with serving(answer) as url, closing(scraping.Servers([url, f"{url}/v1"], 1)) as servers:
        asyncio.run(servers.start())
        listener = find_listener("127.0.0.1", int(url.rpartition(":")[2]))
        assert (listener.is_local, listener.pid) == (True, os.getpid())
        wait_for("answers")
        thawed.clear()
        assert wait_for("slow to answer").counts.running is None
        failing.set(), thawed.set()
        wait_for("HTTP 500")
        failing.clear()
        assert wait_for("answers").counts.output_tokens
