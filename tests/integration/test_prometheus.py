"""A real Prometheus: with an invented past put into it, and scraping `gputop serve` on the stand-in driver."""

import asyncio
import gzip
import json
import re
import shlex
import subprocess
import time
from contextlib import aclosing
from pathlib import Path

import pytest

from benchmarks.prometheus.round_trip import serving
from benchmarks.prometheus.server import Prometheus, backfill, free_port, scraping
from gputop.cli.arguments import parse_arguments
from gputop.cli.context import CommandContext
from gputop.cli.from_prometheus import open_remote
from gputop.cli.main import main
from gputop.collectors.web import Access, Endpoint
from tests.docs.examples import shell_commands
from tests.support import MIB, RIG_SECRETS, ROOT

pytestmark = pytest.mark.integration
EXAMPLES = ROOT / "examples/prometheus"
START_S = 1_789_992_000  # 2026-09-21 12:00 UTC
PERIOD = ("--since", "2026-09-21 11:00Z", "--until", "2026-09-21 15:00Z")
ODD_POD = 'a"} or vector(1) # \\ é'


def lines(
    host,
    times,
    power_w=lambda t: 300,
    energy_j=lambda t: 1000 + 300 * t,
    util=lambda t: 90,
    used=lambda t: 30_000,
    **labels,
):
    labels = {"gpu": "0", "UUID": f"GPU-{host}", "modelName": "NVIDIA A100-SXM4-80GB", "Hostname": host} | labels
    text = ",".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in labels.items())
    for t in times:
        values = {"GPU_UTIL": util(t), "POWER_USAGE": power_w(t), "FB_USED": used(t), "FB_FREE": 81_000 - used(t)}
        for metric, value in (values | {"TOTAL_ENERGY_CONSUMPTION": 1000 * energy_j(t)}).items():
            yield f'DCGM_FI_DEV_{metric}{{{text},job="dcgm",instance="{host}:9400"}} {value} {START_S + t}\n'


def invented_past():
    hour, exporter = range(0, 3601, 15), {"pod": "dcgm-exporter-x1", "namespace": "gpu-operator"}
    yield from lines("reset", hour, energy_j=lambda t: 1000 + 300 * (t % 1800))
    yield from lines("gap", (t for t in hour if not 600 < t < 1500), **exporter)
    yield from lines("stops", hour[:41], util=lambda t: 100, power_w=lambda t: 300 if t < 585 else 90)
    yield from lines("pair", hour, replica="a")
    yield from lines("pair", range(7, 7200, 15), replica="b")
    yield from lines("peak", hour, used=lambda t: 70_000 if t == 1515 else 30_000)
    first, second = ({"exported_pod": pod, "exported_namespace": "ml"} | exporter for pod in ("first", ODD_POD))
    yield from lines("pods", hour[:130], **first)
    yield from lines(
        "pods", hour[130:], util=lambda t: 0, power_w=lambda t: 70, energy_j=lambda t: 5e5 + 70 * t, **second
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    backfill(folder := tmp_path_factory.mktemp("past"), invented_past())
    return folder


@pytest.fixture
def past(folder):
    with Prometheus(folder) as prometheus:
        yield prometheus.url


@pytest.fixture
def ask(capsys):
    def ask(*arguments, status=0):
        assert main(["--json", *arguments]) == status
        return json.loads(capsys.readouterr().out)

    return ask


def summaries(report):
    return {gpu["host"]: gpu["summary"] for gpu in report["gpus"]}


def advised(report):
    return {(each["host"], each["rule"], *each["gpus"]) for each in report["advice"] if each["severity"] != "info"}


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    return found


def test_a_reset_a_gap_a_stop_and_a_pair_of_servers_each_count_what_happened(past, ask):
    report = ask("advise", "--prometheus", past, *PERIOD)
    of = summaries(report)
    assert (of["reset"]["energy_j"], of["reset"]["energy_estimated"]) == (300 * 3600, True)
    assert (of["gap"]["samples"], of["gap"]["energy_j"]) == (241 - 59, 300 * 3600)  # the counter ran on
    assert of["stops"]["samples"] == 41  # five more minutes of its last value would be a hang
    assert 478 <= of["pair"]["samples"] <= 481 and of["pair"]["energy_j"] == pytest.approx(300 * 7192)
    assert {found for found in advised(report) if found[1] in ("hang", "gpu-fault", "idle-holder")} == {
        ("pods", "idle-holder", 0)
    }
    assert {host["name"] for host in report["hosts"] if host["status"] == "ok"} == {"pair"}


def test_steps_keep_the_energy_and_the_peak_and_repeat_nothing(past, ask):
    report = ask("advise", "--prometheus", past, *PERIOD, "--step", "300")
    of = summaries(report)
    assert (of["peak"]["memory_used_bytes_max"], of["peak"]["energy_j"]) == (70_000 * MIB, 300 * 3600)
    assert (of["peak"]["samples"], of["stops"]["samples"]) == (13, 3)
    assert any("steps of 5 min" in note for note in report["notes"])
    assert not any("shared" in each["title"] for each in report["advice"])


def test_a_label_is_matched_as_text_and_becomes_a_job_without_a_pid(past, ask):
    report = ask(
        "advise",
        "--prometheus",
        past,
        *PERIOD,
        "--selector",
        f"namespace=ml,pod={json.dumps(ODD_POD, ensure_ascii=False)}",
    )
    assert [(job["name"], job["pids"]) for job in report["jobs"]] == [(f"ml/{ODD_POD}", [])]
    assert [process["pid"] for process in report["processes"]] == [None]
    assert ask("advise", "--prometheus", past, *PERIOD, "--host", "gap")["jobs"] == []
    for flags in (("--selector", "namespace=none"), ("--host", 'gap"} or {a="')):
        assert ask("advise", "--prometheus", past, *PERIOD, *flags, status=3)["error"]["code"] == "no-metrics"
    refused = ask("advise", "--prometheus", past, *PERIOD, "--selector", "job=~(", status=3)
    assert "error parsing regexp" in refused["error"]["message"]


def test_a_server_with_low_limits_gives_the_same_in_more_parts(folder, ask):
    reports = []
    for flags in ((), ("--query.max-samples=1500",)):
        with Prometheus(folder, flags=flags) as prometheus:
            reports += [
                ask("advise", "--prometheus", prometheus.url, *PERIOD, *more)["gpus"] for more in ((), ("--step=60",))
            ]
            refusals = Endpoint(prometheus.url).get("/metrics").decode()
    assert reports[:2] == reports[2:]
    assert 'prometheus_http_requests_total{code="422"' in refusals


def test_tls_a_password_and_a_path_prefix_work_and_the_export_holds_no_secret(folder, ask, tmp_path, monkeypatch):
    certificate = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key.pem -out cert.pem"
    )
    subprocess.run(
        ["openssl", *certificate.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True
    )
    tls = {
        "cert_file": "cert.pem",
        "key_file": "key.pem",
        "client_auth_type": "RequireAndVerifyClientCert",
        "client_ca_file": "cert.pem",
    }
    users = {"me": "$2b$04$Y8FlG8IUyWPY9fiLBRJV1u936Qf4aEqKvNi42LJsIQChiOCzEqBR."}  # the hash of open-sesame
    Path("web.yml").write_text(json.dumps({"tls_server_config": tls, "basic_auth_users": users}))
    flags = (f"--web.config.file={tmp_path / 'web.yml'}", "--web.route-prefix=/prom")
    access = Access(None, "me:open-sesame", "cert.pem", "cert.pem", "key.pem")
    with Prometheus(folder, None, flags, "https://{}/prom", access) as prometheus:
        plain = ("advise", "--prometheus", prometheus.url, *PERIOD, "--host", "peak")
        trusting = (*plain, "--ca-file", "cert.pem", "--cert-file", "cert.pem", "--key-file", "key.pem")
        assert ask(*plain, status=3)["error"]["code"] == "tls"
        assert ask(*trusting, status=3)["error"]["code"] == "denied"
        monkeypatch.setenv("GPUTOP_PROMETHEUS_BASIC_AUTH", "me:open-sesame")
        report = ask(*trusting, "--export", "peak.jsonl.gz")
    assert ask("advise", "peak.jsonl.gz")["gpus"] == report["gpus"]
    assert "sesame" not in gzip.decompress(Path("peak.jsonl.gz").read_bytes()).decode() + json.dumps(report)


def test_promtool_passes_the_rules_and_their_tests():
    for check in (("check", "rules", "alerts.yml"), ("test", "rules", "alerts.test.yml")):
        subprocess.run(["promtool", *check], cwd=EXAMPLES, check=True)


def test_what_is_served_passes_promtool_fills_the_dashboard_and_reads_back_the_same(tmp_path, ask):
    port = free_port()
    with Prometheus(tmp_path, {"scrape_configs": [scraping("gpu", 1, [port])]}) as prometheus:
        with serving("h100x8-straggler", port, "--at", "12"):
            until(lambda: prometheus.query('count_over_time(gputop_advice{rule="straggler"}[1m]) > 20'))
            page = Endpoint(f"127.0.0.1:{port}").get("/metrics").decode()
            live = ask("advise", "--prometheus", prometheus.url)
            for panel in json.loads((EXAMPLES / "dashboard.json").read_text())["panels"]:
                for target in panel["targets"]:
                    assert prometheus.query(re.sub(r"\$__\w+", "1m", target["expr"].replace("$host", ".*"))), panel[
                        "title"
                    ]
        report = ask("advise", "--prometheus", prometheus.url, "--since", "7d")

        def served(query):
            return [
                float(each["value"][1])
                for each in sorted(prometheus.query(query), key=lambda each: each["metric"]["gpu"])
            ]

        power_w = served("last_over_time(DCGM_FI_DEV_POWER_USAGE[5m])")
        counter, power = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION[5m]", "DCGM_FI_DEV_POWER_USAGE[5m]"
        before = f"(count_over_time({power}) - count_over_time({counter})) * avg_over_time({power})"  # it first appears
        energy_j = served(f"(max_over_time({counter}) - min_over_time({counter})) / 1000 + {before}")
    assert [gpu["now"]["power_w"] for gpu in report["gpus"]] == power_w
    assert [gpu["summary"]["energy_j"] for gpu in report["gpus"]] == pytest.approx(energy_j, rel=0.005)
    host = report["hosts"][0]["name"]
    assert advised(report) == advised(live) == {(host, "straggler", 5), (host, "thermal-throttle", 5)}
    assert not any(word in page for word in (*RIG_SECRETS, "train.py", "torchrun"))

    def lint(text):
        return subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)

    assert lint("".join(line for line in page.splitlines(True) if "DCGM_FI_" not in line)).returncode == 0
    assert {line.partition(" ")[2] for line in lint(page).stderr.splitlines()} == {  # of dcgm-exporter's own names
        'counter metrics should have "_total" suffix',
        "label names should be written in 'snake_case' not 'camelCase'",
        "metric name should not include type 'counter'",
    }


async def test_a_host_is_marked_while_its_exporter_or_the_server_is_away_and_comes_back(tmp_path):
    port, times = free_port(), []
    prometheus = Prometheus(tmp_path, {"scrape_configs": [scraping("gpu", 1, [port])]})

    async def turns(status):
        async def first():
            async for arrived in samples:
                times.extend(sample.time_s for sample in arrived)
                if arrived[-1].host.status == status:
                    return arrived[-1]
            raise AssertionError("the samples ended")

        return await asyncio.wait_for(first(), 60)

    with serving("t4-saturated", port):
        with prometheus:
            until(lambda: prometheus.query("count_over_time(DCGM_FI_DEV_GPU_UTIL[1m]) > 3"))
            samples = open_remote(CommandContext.of(parse_arguments(["--prometheus", prometheus.url]))).samples()
            await turns("ok")
        away = await turns("stale")
        assert "Connection refused" in away.host.reason and away.gpus[0].reading is None
    async with aclosing(samples):
        with prometheus:
            with serving("t4-saturated", port):
                assert (await turns("ok")).gpus[0].reading.util_pct > 50
            assert "no sample" in (await turns("stale")).host.reason
    assert times == sorted(set(times))


@pytest.mark.parametrize("command", [command for command in shell_commands() if "--prometheus" in command])
def test_a_command_in_the_docs_succeeds(command, tmp_path):
    now_s = int(time.time()) - START_S
    backfill(tmp_path, lines("gpu01", range(now_s - 3600, now_s, 15)))
    with Prometheus(tmp_path) as prometheus:
        assert main(shlex.split(command.replace("http://prometheus:9090", prometheus.url))[1:]) == 0
