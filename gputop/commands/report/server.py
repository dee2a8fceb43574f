"""What the page says of an inference server."""

from collections.abc import Iterator
from itertools import groupby

from gputop import units
from gputop.advisor.serving.cost import token_cost
from gputop.advisor.serving.log import ServerLog
from gputop.advisor.serving.traffic import latency
from gputop.advisor.session.session import Session
from gputop.commands.report.charts import Chart, ChartMetric, single_plot_chart
from gputop.commands.report.series import Bucket, Stats
from gputop.commands.report.steps import Workload, cost_figure
from gputop.commands.report.tables import Figure
from gputop.commands.report.time_axis import TimeAxis
from gputop.render.server import cost_text, rate_text, setup_text

CHART_POINTS = 400
_LATENCY_NAMES = {"first_token": "First token", "between_tokens": "Between tokens"}
_HINT = "Latencies are estimated from the server's histograms. Rates and costs include its idle time."


def _figures(session: Session, log: ServerLog) -> Iterator[Figure]:
    """Yield a server's headline figures over the whole session: token rate, KV cache, latencies and cost."""
    traffic = log.total
    basis = f"tokens of output a second; {rate_text(traffic, 'prompt_tokens')} of prompts"
    yield Figure("Throughput", rate_text(traffic, "output_tokens"), basis)
    yield Figure("KV cache", units.percent(log.peaks.kv_cache_pct), "in use at its peak")
    for kind, quantiles_s in log.latencies(traffic).items():
        if quantiles_s["p50"] is not None:
            basis = f"the median; {latency(quantiles_s['p95'])} at p95"
            yield Figure(_LATENCY_NAMES[kind], latency(quantiles_s["p50"]), basis)
    cost = token_cost(session, log, traffic)
    if cost.usd_per_million_output_tokens:
        basis = f"of output, at {'list' if cost.at_list_price else 'your'} price"
        yield cost_figure("A million tokens", cost.usd_per_million_output_tokens, cost.at_list_price, basis)


def server_workload(session: Session, log: ServerLog) -> Workload:
    """Describe an inference server over the whole session."""
    traffic, peaks = log.total, log.peaks
    facts = {
        "Model": log.facts.model,
        "Address": log.facts.url,
        "Requests": f"{units.number(traffic.requests)} ended, {units.number(traffic.preemptions)} preempted",
        "Most at once": f"{units.number(peaks.running)} running, {units.number(peaks.waiting)} waiting",
        "Cost": cost_text(session, log, traffic),
        "Set-up": setup_text(log),
    }
    return Workload(
        title=log.name,
        figures=list(_figures(session, log)),
        throughput=f"{rate_text(traffic, 'output_tokens')} tokens/s",
        hint=_HINT,
        setup={label: text for label, text in facts.items() if text},
    )


def _cache_stretches(session: Session, log: ServerLog, field: str) -> list[list[Bucket]]:
    """Return chart data for the KV cache's use: evenly spaced time buckets, in one list for each unbroken line.

    The line breaks where the cache was not read. Each bucket keeps its value under the name `field`.
    """
    step_s = session.duration_s / CHART_POINTS
    # A server's history keeps the use of its cache in the field `util_pct`.
    values = log.history.series("util_pct", session.time_s, session.duration_s, CHART_POINTS)
    buckets: list[Bucket | None] = []
    for point, pct in enumerate(values):
        from_s = session.began_s + point * step_s
        buckets.append(
            None if pct is None else Bucket(from_s, from_s + step_s, step_s, {field: Stats(pct, pct, pct, 1)})
        )
    return [list(filter(None, group)) for was_read, group in groupby(buckets, key=bool) if was_read]


def cache_charts(session: Session, log: ServerLog, axis: TimeAxis, is_only_server: bool) -> list[Chart]:
    """Return the chart of a server's KV cache, or no chart if the cache was never read."""
    if log.peaks.kv_cache_pct is None or not session.duration_s:
        return []
    title = "KV cache" if is_only_server else f"KV cache of {log.facts.url}"
    metric = ChartMetric("kv_cache_pct", title, "memory", units.percent)
    return [single_plot_chart(_cache_stretches(session, log, metric.field), metric, 100, "0 to 100% in use", axis)]
