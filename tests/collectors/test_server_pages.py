"""Pages of metrics as readings, and the job that serves them."""

import pytest

from gputop.advisor.serving.traffic import quantile
from gputop.collectors.servers.owner import Listener, jobs_serving
from gputop.collectors.servers.page import read_page
from gputop.collectors.servers.scraping import metrics_url
from gputop.commandline import billions_in_name
from gputop.samples import Host, Process, Sample, ServerFacts
from tests.fake_server import DIALECTS, LOADS, MODEL, Model
from tests.support import GIB

VLLM, SGLANG = f"vllm serve {MODEL} --port 8000", f"python -m sglang.launch_server --model-path {MODEL}"
OTHER = "vllm serve Qwen/Qwen3-8B --port 8001"


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_gives_the_same_figures(dialect):
    model = Model(**LOADS["preempting"])
    model.run_until(30)
    facts, counts = read_page("url", model.page(dialect))
    assert (facts.engine.lower(), facts.model, facts.replicas) == (dialect.partition("-")[0], MODEL, 1)
    assert (counts.running, counts.waiting) == (model.batch, len(model.waiting))
    assert (counts.output_tokens, counts.prompt_tokens) == (model.output_tokens, model.prompt_tokens)
    assert counts.kv_cache_pct == pytest.approx(100 * model.used / 60_000, abs=0.05)
    assert list(counts.first_tokens) == model.counts["first"] and sum(counts.token_gaps) == model.output_tokens
    known = (None, None) if dialect == "sglang-old" else (model.preemptions, 60_000)
    assert (counts.preemptions, facts.kv_cache_tokens) == known


def test_vllms_engines_are_summed_and_its_old_names_are_not_added_to_the_new():
    facts, counts = read_page(
        "url",
        """vllm:num_requests_running{engine="0",model_name="m"} 3.0
vllm:num_requests_running{engine="1",model_name="m"} 4.0
vllm:num_requests_waiting{engine="0",model_name="m"} 2.0
vllm:num_requests_waiting_by_reason{engine="0",model_name="m",reason="capacity"} 2.0
vllm:gpu_cache_usage_perc{engine="0",model_name="m"} 0.25
vllm:kv_cache_usage_perc{engine="0",model_name="m"} 0.25
vllm:kv_cache_usage_perc{engine="1",model_name="m"} 0.5
vllm:request_success_total{engine="0",finished_reason="stop",model_name="m"} 1e+03
vllm:request_success_total{engine="0",finished_reason="length",model_name="m"} 5.0
vllm:request_success_created{engine="0",finished_reason="stop",model_name="m"} 1.7e+09
vllm:generation_tokens_total{engine="0",model_name="m"} NaN
vllm:cache_config_info{block_size="16",gpu_memory_utilization="None",num_gpu_blocks="9",kv_cache_size_tokens="99"} 1.0
""",
    )
    assert (facts.replicas, facts.kv_cache_tokens, facts.memory_share_pct) == (2, 99, None)
    assert (counts.running, counts.waiting, counts.kv_cache_pct, counts.requests) == (7, 2, 50, 1005)
    assert counts.output_tokens is None


def test_sglangs_replicas_are_summed_but_not_its_ranks_or_priorities():
    series = [
        f'sglang:num_running_reqs{{dp_rank="{dp}",priority="{priority}",tp_rank="{2 * dp + tp}"}} {n}'
        for dp in range(2)
        for tp in range(2)
        for priority, n in (("", 10), ("1", 4), ("2", 6))
    ]
    more = ['sglang:weight_memory_usage_gb{tp_rank="0"} 7.5', 'sglang:num_retractions_sum{model_name="m"} 3']
    facts, counts = read_page("url", "\r\n".join(series + more))
    assert (counts.running, facts.replicas, facts.weights_bytes, counts.preemptions) == (20, 2, 7.5 * GIB, 3)


def test_a_models_name_stays_text():
    facts, _ = read_page("url", 'vllm:num_requests_running{model_name="a\x1b[2J\\"\\nb"} 1\n')
    assert facts.model.isprintable() and facts.model.startswith("a")


def test_a_quantile_lies_within_its_bucket():
    edges = (10, 20, 40)
    assert [quantile(edges, (0, 10, 10, 0), share) for share in (0.25, 0.5, 0.75)] == [15, 20, 30]
    assert quantile(edges, (0, 0, 1, 9), 0.5) == 40 and quantile(edges, (0, 0, 0, 0), 0.5) is None


@pytest.mark.parametrize("given", ["", "/", "/metrics", "/metrics/", "/v1", "/v1/", "/v1/chat/completions"])
def test_any_address_of_the_server_leads_to_its_metrics(given):
    assert metrics_url(f"http://h:1{given}") == "http://h:1/metrics"
    assert metrics_url(f"https://h/v1/llm{given}?a=b") == "https://h/v1/llm/metrics?a=b"


def test_a_size_is_read_from_a_name_only_where_it_is_the_whole_models():
    sizes = {MODEL: 8, "Qwen/Qwen3-30B-A3B": 30, "Qwen2.5-0.5B": 0.5, "gpt-oss-120b": 120, "Llama-3-70B-4bit": 70}
    unknown = ("Mixtral-8x7B-v0.1", "Llama-4-Scout-17B-16E-Instruct", "gemma-3n-E4B", "DeepSeek-R1", "a-7B, b-7B")
    assert {name: billions_in_name(name) for name in (*sizes, *unknown)} == sizes | dict.fromkeys(unknown)


@pytest.mark.parametrize(
    ("commands", "listener", "job"),
    [
        ([VLLM, VLLM], Listener(8000, True, pid=11), "1"),
        ([VLLM, "python app.py"], Listener(8000, True, pid=111), "1"),  # a worker has the port
        ([VLLM, "python train.py"], Listener(9000, True), "0"),
        ([SGLANG, VLLM], Listener(9000, True, pid=99), "1"),
        ([OTHER, VLLM], Listener(9000, True), "1"),
        ([VLLM, VLLM.replace("8000", "8001")], Listener(8001, True), "1"),
        ([VLLM, VLLM], Listener(9000, True), None),
        ([OTHER], Listener(9000, True), None),
        ([SGLANG], Listener(9000, True), None),
        ([VLLM], Listener(8000, False), None),  # another machine, or a tunnel
        ([VLLM], Listener(9000, True, pid=99, is_server=True), None),  # a second vLLM, on no GPU that is shown
    ],
)
def test_a_server_gets_its_own_job_or_none(commands, listener, job):
    processes = tuple(Process(10 + n, str(n), each, worker_pids=(110 + n,)) for n, each in enumerate(commands))
    sample, facts = Sample(0, Host(), processes=processes), ServerFacts("url", "vLLM", MODEL)
    assert jobs_serving(sample, [(facts, listener)]) == [job]


def test_two_servers_never_share_a_job():
    sample, facts = Sample(0, Host(), processes=(Process(10, "0", VLLM),)), ServerFacts("url", "vLLM", MODEL)
    sure, unsure = (facts, Listener(8000, True, pid=10)), (facts, Listener(9000, True))
    assert jobs_serving(sample, [unsure, sure]) == [None, "0"]
    assert jobs_serving(sample, [unsure, unsure]) == [None, None]
