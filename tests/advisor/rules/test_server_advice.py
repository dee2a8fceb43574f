"""The rules and the outputs, on a simulated server and a simulated GPU."""

import json
from functools import cache
from pathlib import Path
from statistics import median

import pytest

from gputop.cli.main import main
from gputop.collectors.servers.page import read_page
from gputop.recording.snapshot.export import Export
from gputop.render.json_report.host import report
from gputop.render.view import View
from gputop.samples import Origin, Server, ServerCounts
from scripts.simulate import A100, H100, Work, level, simulate
from tests.fake_server import LOADS, MODEL, Model
from tests.screens.drawing import host_page
from tests.support import ROOT, acted_on, fold, remarks

URL = "http://localhost:8000/metrics"
COMMANDS = {"vllm": f"vllm serve {MODEL}", "sglang": f"python -m sglang.launch_server --model-path {MODEL}"}
BOTH = pytest.mark.parametrize("dialect", COMMANDS)


def served(load, dialect="vllm", seconds=80, every_s=4, card=H100, flags="", util=90, mib=73900, at=None, **options):
    """`at(t, model)` may change the model, replace it, or return False for no answer."""
    name, beside = options.pop("name", MODEL), options.pop("beside", [])
    model = load if isinstance(load, Model) else Model(**LOADS[load] | options)
    work = Work(f"{COMMANDS[dialect]} {flags}", level(util), level(mib), workers=0)
    for n, sample in enumerate(simulate(card, 1 + len(beside), [work, *beside], seconds, every_s)):
        change = at and at(n * every_s, model)
        model = change or model
        model.run_until(model.t + every_s if n else 30)
        facts, counts = read_page(URL, model.page(dialect, name))
        counts = ServerCounts(reason="Refused.") if change is False else counts._replace(read_s=sample.time_s)
        yield sample._replace(servers=(Server(facts._replace(job=sample.processes[0].job, is_local=True), counts),))


def without_job(samples, **parts):
    for sample in samples:
        (server,) = sample.servers
        yield sample._replace(servers=(server._replace(facts=server.facts._replace(job=None)),), **parts)


def advice(*arguments, **options):
    return acted_on(fold(served(*arguments, **options)))


@BOTH
@pytest.mark.parametrize(("load", "util"), [("healthy", 35), ("bursty", 60), ("idle", 0)])
def test_a_server_that_keeps_up_is_left_alone(load, util, dialect):
    assert advice(load, dialect, 120, util=util) == {}


def test_waiting_for_requests_is_no_fault_however_long_and_has_no_cost_per_token():
    session = fold(served("idle", seconds=3600, every_s=60, util=0))
    assert acted_on(session) == {} and "waited for a request" in remarks(session)["idle-holder"].title
    now = report(session)["jobs"][0]["server"]["now"]
    assert (now["output_tokens_per_s"], now["usd_per_million_output_tokens"]) == (0, None)


@pytest.mark.parametrize(("dialect", "flag"), [("vllm", "--max-num-seqs"), ("sglang", "--max-running-requests")])
def test_the_limit_advised_against_preemptions_ends_them(dialect, flag):
    found = advice("preempting", dialect)
    assert set(found) == {"memory-pressure", "precision"} and found["memory-pressure"].severity == "warning"
    limit = found["memory-pressure"].suggest["max_sequences"]
    assert found["memory-pressure"].paste == f"{flag} {limit}"
    assert "may cost some throughput" in found["memory-pressure"].action
    before, after = Model(**LOADS["preempting"]), Model(**LOADS["preempting"], limit=limit)
    before.run_until(200), after.run_until(200)
    assert after.preemptions < 0.05 * before.preemptions and after.output_tokens > 0.85 * before.output_tokens


@BOTH
def test_the_limit_advised_against_a_queue_ends_it_in_two_steps(dialect):
    found = advice("limited", dialect)
    assert set(found) == {"batch-size"} and found["batch-size"].confidence == "medium"
    for _ in range(2):
        found = advice("limited", dialect, 40, limit=found["batch-size"].suggest["max_sequences"])
        if not found:
            break
    assert found == {}


def test_a_stated_limit_confirms_the_cause_or_rules_it_out():
    assert advice("limited", flags="--max-num-seqs 16")["batch-size"].confidence == "high"
    assert "batch-size" not in advice("limited", flags="--max-num-seqs=256")


@BOTH
def test_a_queue_behind_prefill_needs_a_faster_card_and_no_setting(dialect):
    assert set(advice("overloaded", dialect, card=A100)) == {"gpu-upgrade"}
    assert advice("overloaded", dialect, card=A100, util=30) == {}


def test_a_cache_that_admits_no_more_is_full_without_preemptions():
    found = advice("full", "sglang")
    assert found["memory-pressure"].severity == "suggestion" and "max_sequences" not in found["memory-pressure"].suggest
    assert found["precision"].paste == "--kv-cache-dtype fp8_e4m3"


def test_fp8_is_advised_only_where_it_can_be_had_and_is_not_in_use():
    assert "precision" not in advice("preempting", seconds=30, card=A100)
    assert "precision" not in advice("preempting", "sglang", 30, flags="--kv-cache-dtype fp8_e5m2")


def test_free_memory_goes_to_the_cache():
    found = advice("preempting", "sglang", 30, flags="--mem-fraction-static 0.5", mib=44000)
    assert found["memory-pressure"].paste == "--mem-fraction-static 0.89"


def test_a_shorter_context_is_advised_only_against_a_few_long_prompts():
    assert "--max-model-len 8192" in advice("preempting", seconds=120, long_share=0.02)["memory-pressure"].paste
    assert "context_tokens" not in advice("preempting", prompt=12_000, cache=120_000)["memory-pressure"].suggest


def hang_at_20(t, model):
    model.hung = t >= 20


@BOTH
def test_requests_that_wait_for_no_token_are_a_hang(dialect):
    found = advice("healthy", dialect, 100, at=hang_at_20, util=0)
    assert set(found) == {"hang"} and found["hang"].severity == "critical"
    assert advice("healthy", dialect, 70, at=hang_at_20) == {}


def test_gauges_that_only_stand_still_may_be_left_over_from_cancelled_requests():
    def cancel(t, model):
        model.hung, model.rate = True, lambda _: 0

    def stopped(load):
        (model := Model(**LOADS[load])).run_until(30)
        return advice(model, at=cancel, util=0)

    assert stopped("healthy") == {}
    assert [(each.rule, each.severity, each.paste[:4]) for each in stopped("limited").values()] == [
        ("hang", "warning", "curl")
    ]


@cache
def long_watch(rate=1, burst=0, name=MODEL):
    load = Model(lambda t: burst if burst and 100 < t < 160 else rate)
    return list(served(load, seconds=960, every_s=20, util=40, name=name))


def test_a_downgrade_says_how_long_it_watched_and_needs_enough():
    found = acted_on(fold(long_watch()))["gpu-downgrade"]
    assert "16 min" in found.title and found.confidence == "low"
    short = fold(long_watch()[:40])
    assert acted_on(short) == {} and "13 min" in remarks(short)["gpu-downgrade"].title


def test_a_downgrade_is_sized_on_the_peak_and_the_weights():
    small = acted_on(fold(long_watch()))["gpu-downgrade"].suggest["catalog_id"]
    after_peak = acted_on(fold(long_watch(burst=14))).get("gpu-downgrade")
    assert after_peak is None or after_peak.suggest["catalog_id"] != small
    assert acted_on(fold(long_watch(name="my-model"))) == {}
    assert acted_on(fold(long_watch(), billing="owned")) == {}


def test_the_figures_are_the_models_own():
    model = Model(**LOADS["healthy"])
    samples = list(served(model, seconds=100))
    tokens = model.output_tokens - samples[0].servers[0].counts.output_tokens
    summary = report(fold(samples, Origin(usd_per_hour=3.6)))["jobs"][0]["server"]["summary"]
    assert summary["output_tokens"] == tokens and summary["at_list_price"] is False
    assert summary["usd_per_million_output_tokens"] == pytest.approx(0.1 / tokens * 1e6, rel=0.001)
    assert summary["first_token_p50_s_estimate"] == pytest.approx(median(model.first_token_s), rel=0.3)
    owned = report(fold(samples, billing="owned"))["servers"][0]["summary"]
    assert owned["usd_per_million_output_tokens"] is None
    assert owned["gpu_hours_per_million_output_tokens"] == pytest.approx(100 / 3600 / tokens * 1e6, rel=0.001)


def test_a_server_goes_stale_and_starts_afresh():
    def restart(t, model):
        return False if 40 <= t < 52 else Model(**LOADS["healthy"]) if t == 52 else None

    samples = list(served("preempting", seconds=100, at=restart))
    (stale,) = report(fold(samples[:12]))["servers"]
    assert (stale["status"], stale["reason"], stale["now"]["running"]) == ("stale", "Refused.", None)
    session = fold(samples)
    (back,) = report(session)["servers"]
    assert (back["status"], back["restarts"], back["now"]["preemptions"]) == ("ok", 1, 0)
    assert back["summary"]["preemptions"] > 0 and back["summary"]["kv_cache_pct_max"] < 10
    assert not any(each.advice.actionable for each in session.findings.current)


def test_a_server_on_no_visible_gpu_is_still_advised_but_not_priced():
    nothing = dict.fromkeys(("gpus", "processes", "usage", "placements"), ())
    session = fold(without_job(served("preempting", seconds=30), **nothing))
    found = report(session)
    assert (found["advice"][0]["rule"], found["advice"][0]["server"]) == ("memory-pressure", URL)
    assert found["servers"][0]["now"]["usd_per_million_output_tokens"] is None
    assert "KV cache overflows" in shown("overview", session)


def test_a_gpu_that_may_be_the_servers_gets_no_training_advice():
    unlisted = dict.fromkeys(("processes", "usage", "placements"), ())
    samples = list(without_job(served("healthy", seconds=40, util=30), **unlisted))
    assert acted_on(fold(samples)) == {}
    assert any("vLLM is a server" in each.title for each in remarks(fold(samples)).values())


def shown(page, session, width=78, height=20):
    body = host_page(session, View(page)).draw_body(width, height)
    return "\n".join("".join(text for text, _ in line) for line in body.lines)


def test_the_cache_takes_the_place_of_the_memory_figure():
    session = fold(served("healthy", seconds=20))
    for page in ("overview", "job"):
        assert "KV cache" in shown(page, session) and "first token ~" in shown(page, session)
    assert "Against this card's peaks" in shown("job", session) and "Reserved" in shown("job", session)
    assert "72.2" not in shown("overview", session)
    training = Work("python train.py", level(95), level(40960), gpus=(1,))
    rows = shown("overview", fold(served("healthy", seconds=20, beside=[training]))).splitlines()
    assert "KV " in rows[1] and "40.0" in rows[2]


def test_a_snapshot_gives_the_same_report_a_page_and_an_anonymous_copy(capsys):
    from jsonschema import Draft202012Validator

    samples, origin = list(served("limited", seconds=30, flags="--max-num-seqs 16")), Origin(simulated=True)
    export = Export(Path("run.jsonl.gz"), origin, False)
    for sample in samples:
        export.add(sample)
    export.close()

    def read(*words):
        capsys.readouterr()
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    live, replayed = json.loads(json.dumps(report(fold(samples, origin)))), read("advise", "run.jsonl.gz")
    assert [replayed[key] for key in ("servers", "jobs", "advice")] == [live["servers"], live["jobs"], live["advice"]]
    Draft202012Validator(json.loads((ROOT / "gputop/schemas/report.schema.json").read_text())).validate(replayed)
    assert main(["report", "run.jsonl.gz", "--output", "page.md"]) == 0
    assert "First token" in Path("page.md").read_text() and "--max-num-seqs 64" in Path("page.md").read_text()
    assert main(["export", "run.jsonl.gz", "--anonymize", "--output", "anon.jsonl.gz"]) == 0
    anonymous = read("advise", "anon.jsonl.gz")
    assert "llama" not in json.dumps(anonymous).lower() and "localhost" not in json.dumps(anonymous)
    assert anonymous["advice"][0]["confidence"] == live["advice"][0]["confidence"] == "high"
