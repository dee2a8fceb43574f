"""A fleet's waste at one moment: by job, by user and by host."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from gputop.advisor.accounting.accounts import Account
from gputop.advisor.accounting.billing import HOUR_S
from gputop.advisor.accounting.ledger import GpuTime, total
from gputop.advisor.findings import Finding
from gputop.advisor.fleet.fleet import Fleet
from gputop.advisor.fleet.host import FleetHost

Key = TypeVar("Key")


class WasteShare(NamedTuple):
    """The GPU time of one job, user or host, or of a whole fleet."""

    so_far: GpuTime
    now: GpuTime  # an hour at the present rate
    gpus: int  # that it is on now
    account: Account | None = None  # for a job

    @property
    def finding(self) -> Finding | None:
        """For a job, the finding that best explains its waste so far."""
        return self.account.main_finding(self.so_far) if self.account else None


class FleetWaste(NamedTuple):
    """A fleet's GPU time, in all and divided up. Jobs and users are sorted by their waste so far, the most first."""

    whole: WasteShare
    unused: WasteShare  # of GPUs with no known job
    jobs: dict[str, WasteShare]
    users: dict[str | None, WasteShare]
    hosts: dict[str, WasteShare]
    uses_list_prices: bool

    @property
    def is_priced(self) -> bool:
        return bool(self.whole.so_far.priced_s or self.whole.now.priced_s)

    def weight(self, gpu_time: GpuTime) -> float:
        """Return the waste in `gpu_time` as one number to rank by: dollars, or GPU-hours if no GPU has a price.

        A GPU without a price counts at the mean price of the others.
        """
        so_far = self.whole.so_far
        usd_per_s = so_far.usd / so_far.priced_s if so_far.usd else 1 / HOUR_S
        return gpu_time.wasted_usd + gpu_time.unpriced_waste_s * usd_per_s


def fleet_waste(fleet: Fleet, exactly: bool = True) -> FleetWaste:
    """Return the fleet's GPU time and waste: in all, and by job, user and host.

    Each figure is the booked time, which is final, plus a provisional count of the newest, unbooked readings. Unless
    `exactly`, that count is as of each host's last run of the rules, which is far cheaper.
    """
    sessions = fleet.sessions.values()
    for session in sessions:
        session.review(exactly)
    unbooked_by_job = _unbooked_by_job(fleet)
    hosts = {session.name: _host_share(session) for session in sessions}
    booked_unused = total(_as_billed(fleet.accounts.unused[session.name], session) for session in sessions)
    accounts = {key: account for key, account in fleet.accounts.jobs.items() if fleet.shows_user(account.user)}
    waste = FleetWaste(
        whole=_add_up(GpuTime(), list(hosts.values())),
        unused=_add_up(booked_unused, unbooked_by_job[None]),
        jobs={key: _add_up(account.booked, unbooked_by_job[key], account) for key, account in accounts.items()},
        users=_user_shares(fleet, accounts, unbooked_by_job),
        hosts=hosts,
        uses_list_prices=any(map(_uses_list_prices, sessions)),
    )
    return waste._replace(jobs=_most_waste_first(waste.jobs, waste), users=_most_waste_first(waste.users, waste))


def _add_up(booked: GpuTime, shares: Sequence[WasteShare], account: Account | None = None) -> WasteShare:
    """Return the sum of the shares, with the already final GPU time `booked` added to their time so far."""
    if not shares:
        return WasteShare(booked, GpuTime(), 0, account)
    times_so_far, times_now, gpu_counts, _ = zip(*shares)
    return WasteShare(total((booked, *times_so_far)), total(times_now), sum(gpu_counts), account)


def _as_billed(booked: GpuTime, session: FleetHost) -> GpuTime:
    """Return a host's GPU time without its dollars if the host is not rented.

    Earlier time may have been priced, because a host is known to be a Slurm allocation only once a job shows it.
    """
    return booked if session.billing == "rented" else booked.unpriced()


def _host_share(session: FleetHost) -> WasteShare:
    """Return the GPU time of one host: its final totals, plus its newest readings that are not yet in them."""
    meters = session.meters.values()
    unbooked = [WasteShare(meter.recent, meter.now, int(session.is_answering)) for meter in meters]
    return _add_up(_as_billed(total(meter.booked for meter in meters), session), unbooked)


def _unbooked_by_job(fleet: Fleet) -> dict[str | None, list[WasteShare]]:
    """Split each GPU's newest time, which is not yet in any account, equally among its jobs.

    Return the parts by job key, with None for GPUs that have no job.
    """
    by_job: dict[str | None, list[WasteShare]] = defaultdict(list)
    for session in fleet.sessions.values():
        for meter in session.meters.values():
            fraction = 1 / (len(meter.jobs) or 1)
            share = WasteShare(meter.recent.scaled(fraction), meter.now.scaled(fraction), int(session.is_answering))
            for key in meter.jobs or (None,):
                by_job[key].append(share)
    return by_job


def _user_shares(
    fleet: Fleet, accounts: Mapping[str, Account], unbooked_by_job: Mapping[str | None, list[WasteShare]]
) -> dict[str | None, WasteShare]:
    """Return the GPU time of each user that -u shows: their final total, plus their jobs' newest, unbooked time."""
    booked = fleet.accounts.users
    unbooked: dict[str | None, list[WasteShare]] = {user: [] for user in booked if fleet.shows_user(user)}
    for key, account in accounts.items():
        unbooked.setdefault(account.user, []).extend(unbooked_by_job[key])
    return {user: _add_up(booked.get(user, GpuTime()), shares) for user, shares in unbooked.items()}


def _uses_list_prices(session: FleetHost) -> bool:
    """Return whether any of the host's GPUs is charged at the catalog's price."""
    charged_prices = (meter.track.price for meter in session.meters.values() if meter.usd_per_hour)
    return any(price and price.is_list_price for price in charged_prices)


def _most_waste_first(shares: Mapping[Key, WasteShare], waste: FleetWaste) -> dict[Key, WasteShare]:
    keys = sorted(shares, key=lambda key: waste.weight(shares[key].so_far), reverse=True)
    return {key: shares[key] for key in keys}
