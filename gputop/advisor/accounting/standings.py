"""A fleet's waste at one moment: by job, by user and by host."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from gputop.advisor.accounting.accounts import Account
from gputop.advisor.accounting.waste import HOUR_S, GpuTime, total
from gputop.advisor.findings import Finding
from gputop.advisor.fleet.fleet import Fleet


class WasteShare(NamedTuple):
    so_far: GpuTime
    now: GpuTime  # an hour at the present rate
    gpus: int  # that it is on now
    account: Account | None = None

    @property
    def finding(self) -> Finding | None:
        return self.account.main_finding(self.so_far) if self.account else None


class FleetWaste(NamedTuple):
    """Jobs and users are in the order of their waste so far."""

    whole: WasteShare
    unused: WasteShare  # where no job is known
    jobs: dict[str, WasteShare]
    users: dict[str | None, WasteShare]
    hosts: dict[str, WasteShare]
    uses_list_prices: bool

    @property
    def is_priced(self) -> bool:
        return bool(self.whole.so_far.priced_s or self.whole.now.priced_s)

    def weight(self, spend: GpuTime) -> float:
        """To rank by. A GPU without a price counts at the mean of the others'."""
        so_far = self.whole.so_far
        return spend.wasted_usd + spend.unpriced_waste_s * (so_far.usd / so_far.priced_s if so_far.usd else 1 / HOUR_S)


Share = tuple[GpuTime, GpuTime, int]


def _standing(booked: GpuTime, shares: Iterable[Share], account: Account | None = None) -> WasteShare:
    if not (columns := list(zip(*shares))):
        return WasteShare(booked, GpuTime(), 0, account)
    return WasteShare(total((booked, *columns[0])), total(columns[1]), sum(columns[2]), account)


def standings(fleet: Fleet, exactly: bool = True) -> FleetWaste:
    """Unless `exactly`, each host is taken as of the last run of its rules, which costs far less."""
    accounts, hosts, unused, uses_list_prices = fleet.accounts, {}, [], False
    by_job: dict[Hashable, list[Share]] = defaultdict(list)
    for name, member in fleet.sessions.items():
        member.review(exactly)
        meters = member.meters.values()
        shares = [(meter.recent, meter.now, member.is_heard) for meter in meters]
        booked, its_unused = total(meter.booked for meter in meters), accounts.unused[name]
        if member.billing != "rented":  # a node may be idle at first, and only its first job shows that it is Slurm's
            booked, its_unused = booked.unpriced(), its_unused.unpriced()
        hosts[name] = _standing(booked, shares)
        unused.append(its_unused)
        for meter, (recent, now, gpus) in zip(meters, shares):
            uses_list_prices |= bool(meter.usd_per_hour and meter.track.price and meter.track.price.is_list_price)
            part = 1 / (len(meter.jobs) or 1)
            for key in meter.jobs or (None,):
                by_job[key].append((recent.scaled(part), now.scaled(part), gpus))
    wanted = {key: each for key, each in accounts.jobs.items() if not fleet.users or each.user in fleet.users}
    by_user: dict[str | None, list[Share]] = {u: [] for u in accounts.users if not fleet.users or u in fleet.users}
    for key, account in wanted.items():
        by_user.setdefault(account.user, []).extend(by_job.get(key, ()))
    jobs = {key: _standing(account.booked, by_job.get(key, ()), account) for key, account in wanted.items()}
    users = {user: _standing(accounts.users.get(user, GpuTime()), shares) for user, shares in by_user.items()}
    whole = _standing(GpuTime(), (each[:3] for each in hosts.values()))
    found = FleetWaste(whole, _standing(total(unused), by_job[None]), jobs, users, hosts, uses_list_prices)
    return found._replace(
        jobs=dict(sorted(jobs.items(), key=lambda item: -found.weight(item[1].so_far))),
        users=dict(sorted(users.items(), key=lambda item: -found.weight(item[1].so_far))),
    )
