"""--prometheus: live, or a past period."""

import argparse
import math
import os
import time
from collections.abc import Callable
from functools import partial

from gputop.cli.setup import CommandContext
from gputop.collectors.prometheus.api import Api, base_url
from gputop.collectors.prometheus.live import LOOKS_BACK_S, Live
from gputop.collectors.prometheus.past import Past, step_for
from gputop.collectors.prometheus.selector import parse_selector
from gputop.collectors.prometheus.survey import Survey, survey
from gputop.collectors.web import Access, Endpoint, read_secret
from gputop.errors import GputopError
from gputop.when import Clock

TOKEN, BASIC_AUTH = "GPUTOP_PROMETHEUS_TOKEN", "GPUTOP_PROMETHEUS_BASIC_AUTH"
LIVE_TIMEOUT_S, PAST_TIMEOUT_S = 20, 60
DEFAULT_PERIOD_S = 3600  # up to --until, where there is no --since


def open_remote(setup: CommandContext) -> Live:
    notes: list[str] = []
    api = Api(partial(_endpoint, setup.args, LIVE_TIMEOUT_S), notes)
    found = _survey(setup, api, lambda now_s: (now_s - LOOKS_BACK_S, now_s))
    return Live(api, found, setup.args.host, setup.config.interval, notes)


def open_past(setup: CommandContext, bounds_of: Callable[[Clock], tuple[float, float]]) -> Past:
    """Times are the server's, in this machine's zone."""

    def period(now_s: float) -> tuple[float, float]:
        since_s, until_s = bounds_of(Clock(lambda: now_s, lambda time_s: time.localtime(time_s).tm_gmtoff))
        if since_s >= now_s:
            raise GputopError("usage", f"--since {setup.args.since} is not in the past, by the server's clock.")
        until_s = min(until_s, now_s)
        return max(until_s - DEFAULT_PERIOD_S if math.isinf(since_s) else since_s, 0), until_s

    if setup.args.since is None and (setup.args.at or setup.args.until is None):
        raise GputopError("usage", "Give --since, for the period to fetch from Prometheus.")
    notes: list[str] = []
    api = Api(partial(_endpoint, setup.args, PAST_TIMEOUT_S), notes)
    found = _survey(setup, api, period)
    return Past(api, found, setup.args.host, step_for(found, setup.args.step, bool(setup.args.skim)), notes)


def _survey(setup: CommandContext, api: Api, period: Callable[[float], tuple[float, float]]) -> Survey:
    args = setup.args
    matchers = [matcher for text in args.selector for matcher in parse_selector(text)]
    if args.only:
        matchers += parse_selector(f'gpu=~"{"|".join(map(str, args.only))}|"')  # a host's own series have no gpu
    return survey(api, matchers, args.host, *period(api.now_s()))


def _endpoint(args: argparse.Namespace, timeout_s: float) -> Endpoint:
    """A file comes before the environment."""
    token, basic = (path and read_secret(path) for path in (args.token_file, args.basic_auth_file))
    if not (token or basic):
        token, basic = os.environ.get(TOKEN), os.environ.get(BASIC_AUTH)
    headers = {"X-Scope-OrgID": args.tenant, "THANOS-TENANT": args.tenant} if args.tenant else {}
    access = Access(token, basic, args.ca_file, args.cert_file, args.key_file, headers)
    return Endpoint(base_url(args.prometheus), access, timeout_s)
