"""From series to samples, and from `gputop serve` back to them. The queries are tested in integration/."""

import json
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gputop.advisor.fleet.fleet import Fleet
from gputop.cli.main import main
from gputop.collectors.prometheus.api import Series, base_url, fetch_in_chunks
from gputop.collectors.prometheus.hosts import HostStreams
from gputop.collectors.prometheus.labels import host_of, workload_of
from gputop.collectors.prometheus.scrapes import fetch_scrapes
from gputop.collectors.prometheus.selector import parse_selector, promql_selector
from gputop.collectors.prometheus.survey import Survey
from gputop.commandline import inference_server
from gputop.commands.serve.metrics import Metrics
from gputop.config import Config
from gputop.errors import GputopError, SourceError
from gputop.recording.snapshot.export import Export
from gputop.render.fleet.figures import FleetTick
from gputop.render.fleet.tiles import all_tiles
from gputop.samples import Gpu, Origin
from scripts.simulate import A100, H100, Work, level, simulate, square
from tests.support import MIB, ROOT, acted_on, catalog, fold


def read(series, interval_s=15, notes=None):
    hosts = HostStreams(interval_s, None, ([] if notes is None else notes).append)
    hosts.assign_names(scrapes := fetch_scrapes(SimpleNamespace(query=lambda *_: series), [], 0, 1))
    return list(hosts.samples(scrapes))


def gpu(times, values, **labels):
    """`values` has a number, or a function of the time, for each metric."""
    labels = {"gpu": "0", "UUID": "GPU-a", "Hostname": "n1", "job": "dcgm", "instance": "n1:9400"} | labels
    return [
        Series(
            {"__name__": f"DCGM_FI_{name}", **labels}, [(t, str(value(t) if callable(value) else value)) for t in times]
        )
        for name, value in values.items()
    ]


def selected(selector, series):
    found = Survey(parse_selector(selector), (0, 0), [], 0, 1, 15, 120, Origin(fleet=True))
    hosts, fleet = HostStreams(15, None, print, found.selects_work), Fleet(found.origin, Config(), catalog())
    hosts.assign_names(scrapes := fetch_scrapes(SimpleNamespace(query=lambda *_: series), [], 0, 1))
    for sample in hosts.samples(scrapes):
        fleet.add(sample)
    return FleetTick.of(fleet)


BUSY = {"DEV_GPU_UTIL": 90, "DEV_FB_USED": 9000, "DEV_TOTAL_ENERGY_CONSUMPTION": lambda t: 1000 + 300_000 * t}


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ('{namespace="ml", pod =~ "a\\\\.b,c"}', 'namespace="ml",pod=~"a\\\\.b,c"'),
        ("namespace=ml,gpu!=0", 'namespace="ml",gpu!="0"'),
        ("""pod='a"} or up{x="'""", 'pod="a\\"} or up{x=\\""'),
        ("pod=~`\\d+`,team=''", 'pod=~"\\\\d+",team=""'),
    ],
)
def test_a_selector_is_quoted_anew(text, query):
    assert promql_selector(["m"], parse_selector(text)) == f'{{__name__="m",{query}}}'


@pytest.mark.parametrize("text", ['a="b"} or up{c="d"', "", "ml", 'a="b', '__name__="up"', 'a="b" c="d"'])
def test_anything_but_matchers_is_refused(text):
    with pytest.raises(GputopError, match="takes label matchers"):
        parse_selector(text)


@pytest.mark.parametrize(
    ("labels", "name", "group"),
    [
        ("job=train instance=n1:9400", None, None),
        ("pod=nvidia-dcgm-exporter-x namespace=gpu-operator", None, None),
        ("pod=metrics-x container=exporter", None, None),
        ("pod=metrics-x namespace=monitoring exported_pod=bert exported_namespace=ml", "ml/bert", None),
        ("pod_name=bert pod_namespace=ml pod=dcgm-exporter-x", "ml/bert", None),
        ("pod=bert-worker-1 namespace=ml container=pytorch", "ml/bert-worker-1", "ml/bert"),
        ("pod=celery-worker-1 namespace=ml container=app", "ml/celery-worker-1", None),
        ("pod=a-0 namespace=ml label_jobset_sigs_k8s_io_jobset_name=a", "ml/a-0", "ml/a"),
        ("hpc_job=77", "slurm-77", "slurm:77"),
    ],
)
def test_a_workload_is_never_the_scrape_job_or_the_exporter(labels, name, group):
    assert (workload_of(dict(pair.split("=") for pair in labels.split())) or (None, None))[:2] == (name, group)


@pytest.mark.parametrize(
    ("pod", "container", "engine"),
    [
        ("vllm-agg-0-decode-x", "main", "vLLM"),
        ("chat-0", "sglang", "SGLang"),
        ("rl-train-0", "vllm", None),
        ("a", "", None),
    ],
)
def test_a_pod_named_after_an_engine_is_taken_for_a_server_and_its_namespace_for_its_user(pod, container, engine):
    process = workload_of({"pod": pod, "container": container, "namespace": "vllm"}).as_process(1)
    assert (inference_server(process.traits or ""), process.user) == (engine, "ns/vllm")


def test_a_host_is_named_by_the_best_label():
    assert host_of({"Hostname": "n1", "node": "other"}) == host_of({"instance": "n1:9400"}) == "n1"
    assert host_of({"Hostname": "dcgm-exporter-x", "node": "n1"}) == "n1"
    assert host_of({"Hostname": "a\x1b[2J"}) == "a\\x1b[2J"


def test_energy_is_unknown_across_a_reset_and_a_silence_is_marked():
    counter = {"DEV_TOTAL_ENERGY_CONSUMPTION": lambda t: 1000 + 300_000 * (t % 45)}
    samples = read(gpu([0, 15, 30, 45, 60, 900], BUSY | counter, pod="a"))
    assert [sample.gpus[0].reading.energy_j for sample in samples[:5]] == [None, 4500, 4500, None, 4500]
    marks = [(each.time_s, each.host.status, each.gpus[0].reading, len(each.processes)) for each in samples[5:7]]
    assert marks == [(105, "stale", None, 1), (405, "lost", None, 0)] and samples[7].host.status == "ok"


def test_a_counter_that_stands_still_and_catches_up_is_not_counted_twice():
    late = {"DEV_POWER_USAGE": 300, "DEV_TOTAL_ENERGY_CONSUMPTION": lambda t: 1000 + 300_000 * (15 if t == 30 else t)}
    session = fold(read(gpu(range(0, 61, 15), late | {"DEV_GPU_UTIL": lambda t: t})))
    assert session.tracks[0].energy_j == 300 * 60


def test_one_scrape_of_a_stale_gpu_is_no_fault():
    samples = list(simulate(A100, 1, [], 150, 15))
    stale = [sample._replace(gpus=(Gpu(sample.gpus[0].device, status="stale"),)) for sample in samples]
    assert [bool(acted_on(fold(samples[:6] + stale[6:end]))) for end in (7, 10)] == [False, True]


def test_values_that_the_exporter_repeats_are_no_readings():
    cached = {"DEV_TOTAL_ENERGY_CONSUMPTION": lambda t: 1000 + 300_000 * (t // 30 * 30)}
    assert [sample.time_s for sample in read(gpu(range(0, 100, 5), BUSY | cached), 5)] == [0, 30, 60, 90]
    read(gpu(range(0, 200, 15), BUSY | {"DEV_TOTAL_ENERGY_CONSUMPTION": 5000}), notes=(notes := []))
    assert "n1 may be stuck" in notes[0]


def test_of_two_servers_one_is_followed_until_it_stops_but_two_hosts_of_one_name_are_both_kept():
    pair = gpu(range(0, 46, 15), BUSY, replica="a") + gpu(range(7, 100, 15), BUSY, replica="b")
    assert [sample.time_s for sample in read(pair)] == [0, 15, 30, 45, 82, 97]
    namesakes = gpu([0, 15], BUSY) + gpu([1, 16], BUSY, UUID="GPU-b", instance="far:9400")
    assert [sample.host.name for sample in read(namesakes)] == ["n1", "n1@far:9400"] * 2


def test_a_job_has_the_figures_of_what_it_holds_alone():
    sliced = [
        series
        for instance, used in (("1", 1000), ("2", 2000))
        for series in gpu([0], {"DEV_FB_USED": used, "DEV_POWER_USAGE": 200}, GPU_I_ID=instance, pod=f"mig{instance}")
    ]
    shared = [series for pod in "ab" for series in gpu([0], BUSY, gpu="1", pod=pod)]
    (sample,) = read(sliced + shared + gpu([0], {"DEV_GPU_UTIL": "NaN", "PROF_GR_ENGINE_ACTIVE": 0.5}, gpu="2"))
    assert [(each.reading.memory_used_bytes, each.reading.power_w, each.reading.util_pct) for each in sample.gpus] == [
        (3000 * MIB, 200, None),
        (9000 * MIB, None, 90),
        (None, None, 50),
    ]
    names = {process.pid: process.name for process in sample.processes}
    held = {names[placed.pid]: placed.memory_bytes for placed in sample.placements}
    assert held == {"a": None, "b": None, "mig1": 1000 * MIB, "mig2": 2000 * MIB}


def test_a_gpu_that_a_selector_leaves_out_is_no_fault():
    samples = read(gpu(range(0, 300, 15), BUSY) + gpu([0, 15], BUSY, gpu="1", UUID="GPU-b"))
    assert samples[-1].gpus[1].reading is None and "gpu-fault" not in acted_on(fold(samples))


@pytest.mark.parametrize(
    "between", [{"PROF_SM_ACTIVE": 0.3}, {"DEV_TOTAL_ENERGY_CONSUMPTION": lambda t: 1 + 2e5 * t}, {}]
)
def test_scrapes_that_all_fall_into_gaps_are_not_idleness(between):
    resting = {"DEV_GPU_UTIL": 0, "DEV_FB_USED": 9000, "DEV_POWER_USAGE": 80}
    assert ("idle-holder" in acted_on(fold(read(gpu(range(0, 600, 30), resting | between), 30)))) == (not between)


def test_a_job_without_a_pid_shows_none_anywhere(capsys):
    export = Export(Path("pod.jsonl"), Origin(log_format="prometheus"), False)
    idle = {"DEV_GPU_UTIL": 0, "DEV_FB_USED": 9000}
    for sample in read(gpu(range(1000, 1600, 15), idle, pod="notebook", namespace="ml")):
        export.add(sample)
    export.close()
    for command in (["advise"], ["replay", "--once"], ["report", "--markdown"], ["advise", "--json"]):
        assert main([*command, "pod.jsonl"]) == 0
        out = capsys.readouterr().out
        assert "ml/notebook" in out and not any(text in out for text in (" -1 ", " -1,", " -1\n", "pid -"))
    jsonschema.validate(json.loads(out), json.loads((ROOT / "gputop/schemas/report.schema.json").read_text()))


def test_a_range_is_halved_until_the_server_takes_it():
    def fetch(start_s, end_s):
        if end_s - start_s > most_s:
            raise SourceError("too-large", "Too many samples.")
        return start_s, end_s

    most_s = 30
    assert list(fetch_in_chunks(0, 70, 10, 100, fetch)) == [(0, 30), (30, 60), (60, 70)]
    most_s = 5
    with pytest.raises(SourceError, match="Narrow it with --selector"):
        list(fetch_in_chunks(0, 70, 10, 100, fetch))


def through_serve(samples, every):
    """The session that serves, and the samples that come back."""
    metrics, points = Metrics(fold([])), defaultdict(list)
    for number, sample in enumerate(samples):
        metrics.add(sample)
        for family in text_string_to_metric_families(metrics.as_text().decode()) if number % every == 0 else ():
            for each in family.samples:
                name = each.name.removesuffix("_total") if each.name.startswith("DCGM") else each.name  # the parser's
                points[tuple(({"__name__": name} | each.labels).items())].append((sample.time_s, f"{each.value:.15g}"))
    return metrics.session, read([Series(dict(labels), each) for labels, each in points.items()], every)


def test_what_is_served_reads_back_to_the_same_records():
    work = Work("python train.py --bf16 --batch-size 8", level(95), level(50_000), (0, 1), launcher="torchrun train.py")
    *_, last = samples = list(simulate(H100, 2, [work], 3))
    back = through_serve(samples, 1)[1][-1]
    assert back.gpus == tuple(
        each._replace(device=each.device._replace(minor=None), reading=each.reading._replace(util_samples_pct=()))
        for each in last.gpus
    )
    assert back.host == last.host._replace(via="prometheus+gputop", utc_offset_s=back.host.utc_offset_s)
    assert (back.usage, back.placements, back.load) == (last.usage, last.placements, last.load)
    assert [(each.pid, each.job, each.rank, each.command) for each in back.processes] == [
        (each.pid, each.job, each.rank, None) for each in last.processes
    ]
    assert back.processes[1].traits == "python-program training precision=bf16 batch_size=8"


@pytest.mark.parametrize(
    ("work", "rule"),
    [
        (Work("python train.py", square(97, 2.3, 0.35), level(27_000), workers=2, worker_cpu_pct=96), "input-starved"),
        (Work("python train.py --bf16", level(96), lambda t: 50_000 + 20 * t), "memory-leak"),
    ],
)
def test_scrapes_15_s_apart_give_the_same_diagnosis(work, rule):
    served, back = through_serve(simulate(A100, 1, [work], 480, 3), 5)
    here, there = acted_on(served), acted_on(fold(back))
    assert rule in here and here.keys() == there.keys()
    assert here[rule].suggest.get("cause") == there[rule].suggest.get("cause")


@pytest.mark.parametrize(("selector", "trouble"), [("exported_namespace=ml", None), ("cluster=east", "warning")])
def test_what_the_selected_work_has_left_is_no_trouble(selector, trouble):
    early, whole = range(15, 90, 15), range(15, 300, 15)
    series = [*gpu(whole, BUSY, pod="a"), *gpu(early, BUSY, pod="b", gpu="1", UUID="GPU-b")]
    moment = selected(selector, [*series, *gpu(early, BUSY, pod="c", Hostname="n2", instance="n2", UUID="GPU-c")])
    assert [tile.severity for tile in all_tiles(moment).values()] == [None, trouble]
    assert [notice.severity for notice in moment.notices if not notice.finding] == [trouble] * bool(trouble)
    assert all_tiles(moment)["n1"].state.endswith(", 1 unseen")


def test_a_job_that_ended_while_its_host_was_silent_was_last_seen_before_that():
    series = [*gpu(range(15, 90, 15), BUSY, pod="a"), *gpu(range(300, 360, 15), BUSY, pod="b")]
    accounts = selected("pod=~.*", series).fleet.accounts.jobs.values()
    assert [(account.name, account.seen_s) for account in accounts] == [("a", 75), ("b", 345)]


OLD_AND_NEW = {  # dcgm-exporter's names up to 4.8, and from 4.9
    ("DEV_GPU_UTIL", 90): ("DEV_GPU_UTIL_RATIO", 0.9),
    ("DEV_MEM_COPY_UTIL", 1): ("DEV_MEMORY_UTIL_RATIO", 0.01),
    ("DEV_FB_USED", 9000): ("DEV_FB_USED_BYTES", "9.437184e+09"),
    ("DEV_FB_TOTAL", 81920): ("DEV_FB_CAPACITY_BYTES", 81920 * MIB),
    ("DEV_POWER_USAGE", 301.5): ("DEV_BOARD_POWER_WATTS", 301.5),
    ("DEV_TOTAL_ENERGY_CONSUMPTION", lambda t: 1000 + 300_000 * t): (
        "DEV_GPU_ENERGY_JOULES_TOTAL",
        lambda t: 1 + 300 * t,
    ),
    ("DEV_SM_CLOCK", 1980): ("DEV_SM_CLOCK_HERTZ", 1_980_000_000),
    ("DEV_GPU_TEMP", 61): ("DEV_GPU_TEMP_CELSIUS", 61),
    ("DEV_XID_ERRORS", lambda t: 79 * bool(t)): ("DEV_XID_ERROR", lambda t: 79 * bool(t)),
    ("PROF_PIPE_TENSOR_ACTIVE", 0.4): ("PROF_TENSOR_UTIL_RATIO", 0.4),
}


def test_the_exporters_new_names_and_units_give_the_same_samples():
    old = read(gpu([0, 15], dict(OLD_AND_NEW.keys()), DCGM_FI_DRIVER_VERSION="580.1"))
    new = read(gpu([0, 15], dict(OLD_AND_NEW.values()), DCGM_FI_SYSTEM_DRIVER_VERSION="580.1"))
    reading = new[1].gpus[0].reading
    assert new == old and (reading.util_pct, reading.energy_j, reading.sm_clock_mhz) == (90, 4500, 1980)
    assert (new[1].host.driver, new[1].events[0].code) == ("580.1", 79)


def test_a_time_sliced_gpu_has_its_own_figures_and_not_a_pods():
    pods = [gpu([0], {"DEV_GPU_UTIL": pct, "DEV_FB_USED": 300}, pod=f"p{pct}", namespace="ml") for pct in (0, 95)]
    (sample,) = read([*pods[0], *pods[1], *gpu([0], {"DEV_GPU_UTIL_RATIO": 0.95, "DEV_FB_USED": 600})])
    reading = sample.gpus[0].reading
    assert (reading.util_pct, reading.memory_used_bytes, len(sample.processes)) == (95, 600 * MIB, 2)


def test_a_container_id_is_no_host_name():
    assert host_of({"Hostname": "8e21d3ebf589", "instance": "n1:9400"}) == "n1"


@pytest.mark.parametrize(
    ("given", "base"),
    [
        ("http://query", "http://query"),
        ("http://h/p/api/v1?t=a", "http://h/p?t=a"),
        ("http://h/graph?g0=up", "http://h"),
    ],
)
def test_an_address_is_cut_back_to_the_servers(given, base):
    assert base_url(given) == base
