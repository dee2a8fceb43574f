"""Open the source that --prometheus names: live, or for a past period."""

import argparse
import math
import os
import time
from collections.abc import Callable
from functools import partial

from gputop.cli.context import CommandContext
from gputop.collectors.prometheus.api import PrometheusApi, base_url
from gputop.collectors.prometheus.live import LOOKS_BACK_S, PrometheusSource
from gputop.collectors.prometheus.past import PrometheusRecording, step_for
from gputop.collectors.prometheus.selector import parse_selector
from gputop.collectors.prometheus.survey import Survey, survey
from gputop.collectors.web import Access, Endpoint, read_secret
from gputop.errors import usage_error
from gputop.when import Clock

TOKEN_VARIABLE = "GPUTOP_PROMETHEUS_TOKEN"
BASIC_AUTH_VARIABLE = "GPUTOP_PROMETHEUS_BASIC_AUTH"
LIVE_TIMEOUT_S = 20
PAST_TIMEOUT_S = 60  # a range query returns much more
DEFAULT_PERIOD_S = 3600  # before --until, if there is no --since

PeriodFromNow = Callable[[float], tuple[float, float]]  # takes the server's time, and returns a start and an end


def open_remote(context: CommandContext) -> PrometheusSource:
    """Return a live source that polls Prometheus for the series that the flags select."""
    notes: list[str] = []
    api = PrometheusApi(partial(_endpoint, context.args, LIVE_TIMEOUT_S), notes)
    series = _find_series(context.args, api, lambda now_s: (now_s - LOOKS_BACK_S, now_s))
    return PrometheusSource(api, series, context.args.host, context.config.interval, notes)


def open_past(context: CommandContext, period_bounds: Callable[[Clock], tuple[float, float]]) -> PrometheusRecording:
    """Return a recording of a past period in Prometheus.

    `period_bounds` turns --since and --until into Unix times. It is given a clock with the server's time and this
    machine's time zone.
    """
    args = context.args

    def period(now_s: float) -> tuple[float, float]:
        """Return the start and end of the period to fetch, given the server's time. It ends now at the latest."""
        since_s, until_s = period_bounds(Clock(lambda: now_s, lambda time_s: time.localtime(time_s).tm_gmtoff))
        if since_s >= now_s:
            raise usage_error(f"--since {args.since} is not in the past, by the server's clock.")
        until_s = min(until_s, now_s)
        if math.isinf(since_s):
            since_s = until_s - DEFAULT_PERIOD_S
        return max(since_s, 0), until_s

    if args.since is None and (args.at or args.until is None):
        raise usage_error("Give --since, for the period to fetch from Prometheus.")
    notes: list[str] = []
    api = PrometheusApi(partial(_endpoint, args, PAST_TIMEOUT_S), notes)
    series = _find_series(args, api, period)
    return PrometheusRecording(api, series, args.host, step_for(series, args.step, bool(args.skim)), notes)


def _find_series(args: argparse.Namespace, api: PrometheusApi, period: PeriodFromNow) -> Survey:
    """Ask the server which series of that period match --selector, -o and --host."""
    matchers = [matcher for text in args.selector for matcher in parse_selector(text)]
    if args.only:
        indices = "|".join(map(str, args.only))
        matchers += parse_selector(f'gpu=~"{indices}|"')  # the empty choice keeps a host's series, which have no gpu
    since_s, until_s = period(api.now_s())
    return survey(api, matchers, args.host, since_s, until_s)


def _endpoint(args: argparse.Namespace, timeout_s: float) -> Endpoint:
    """Return the server's address and credentials. The environment's secrets are used only if no file gives one."""
    token = read_secret(args.token_file) if args.token_file else None
    basic_auth = read_secret(args.basic_auth_file) if args.basic_auth_file else None
    if not (token or basic_auth):
        token, basic_auth = os.environ.get(TOKEN_VARIABLE), os.environ.get(BASIC_AUTH_VARIABLE)
    headers = {"X-Scope-OrgID": args.tenant, "THANOS-TENANT": args.tenant} if args.tenant else {}
    access = Access(token, basic_auth, args.ca_file, args.cert_file, args.key_file, headers)
    return Endpoint(base_url(args.prometheus), access, timeout_s)
