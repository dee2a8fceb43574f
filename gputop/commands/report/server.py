"""What the page says of an inference server."""

from collections.abc import Iterator
from itertools import groupby

from gputop import units
from gputop.advisor.serving.cost import token_cost
from gputop.advisor.serving.log import ServerLog
from gputop.advisor.serving.traffic import latency
from gputop.advisor.session.session import Session
from gputop.commands.report.charts import HOVER_SPOTS, LANE_PX, Axis, Chart, Metric, plot_of
from gputop.commands.report.series import Bucket, Spread
from gputop.commands.report.steps import Probed
from gputop.commands.report.tables import Figure, Table
from gputop.render.server import cost_text, rate_text, setup_text
from gputop.units import small_dollars

POINTS = 400
_LATENCIES = {"first_token": "First token", "between_tokens": "Between tokens"}
_HINT = "Latencies are estimated from the server's histograms. Rates and costs include its idle time."


def _figures(session: Session, log: ServerLog) -> Iterator[Figure]:
    total, found = log.total, token_cost(session, log, log.total)
    yield Figure(
        "Throughput",
        rate_text(total, "output_tokens"),
        f"tokens of output a second; {rate_text(total, 'prompt_tokens')} of prompts",
    )
    yield Figure("KV cache", units.percent(log.peaks.kv_cache_pct), "in use at its peak")
    for what, each in log.latencies(total).items():
        if each["p50"] is not None:
            yield Figure(_LATENCIES[what], latency(each["p50"]), f"the median; {latency(each['p95'])} at p95")
    if usd := found.usd_per_million_output_tokens:
        basis = f"of output, at {'list' if found.at_list_price else 'your'} price"
        yield Figure("A million tokens", "~" * found.at_list_price + small_dollars(usd), basis)


def served(session: Session, log: ServerLog) -> Probed:
    total, peaks, nothing = log.total, log.peaks, Table((), (), ())
    facts = {
        "Model": log.facts.model,
        "Address": log.facts.url,
        "Requests": f"{units.number(total.requests)} ended, {units.number(total.preemptions)} preempted",
        "Most at once": f"{units.number(peaks.running)} running, {units.number(peaks.waiting)} waiting",
        "Cost": cost_text(session, log, total),
        "Set-up": setup_text(log),
    }
    known = {name: text for name, text in facts.items() if text}
    return Probed(log.name, None, list(_figures(session, log)), [], nothing, _HINT, known, nothing)


def cache_chart(session: Session, log: ServerLog, axis: Axis, alone: bool) -> Iterator[Chart]:
    if log.peaks.kv_cache_pct is None or not session.duration_s:
        return
    metric = Metric("kv", "KV cache" + f" of {log.facts.url}" * (not alone), "memory", units.percent)
    step_s = session.duration_s / POINTS
    values = log.history.series("util_pct", session.time_s, session.duration_s, POINTS)
    buckets = [
        None if pct is None else Bucket(at_s, at_s + step_s, step_s, {metric.field: Spread(pct, pct, pct, 1)})
        for point, pct in enumerate(values)
        for at_s in [session.began_s + point * step_s]
    ]
    stretches = [list(filter(None, run)) for is_read, run in groupby(buckets, bool) if is_read]
    plot = plot_of(None, stretches, metric, 100, axis, HOVER_SPOTS // 2)
    yield Chart(metric.title, metric.hue, "0 to 100% in use", "mean", LANE_PX[1], [plot])
