"""--ssh and --hosts: other machines, through the system's ssh."""

import os
import shutil

from gputop.cli.setup import CommandContext
from gputop.collectors.fleet_source import Remote
from gputop.collectors.ssh.feed import FeedConnection
from gputop.collectors.ssh.hostlist import hosts_of, lists_in
from gputop.collectors.ssh.link import Narrow
from gputop.collectors.ssh.pool import Pool
from gputop.collectors.ssh.route import ssh_route
from gputop.errors import GputopError, SourceError
from gputop.samples import Origin, Sample
from gputop.units import index_ranges


def open_remote(setup: CommandContext) -> Remote:
    args = setup.args
    hosts = hosts_of([*(args.ssh or ()), *(lists_in(args.hosts) if args.hosts else ())])
    if not hosts:
        raise GputopError("bad-host", f"{args.hosts or '--ssh'} names no host.")
    if not shutil.which("ssh"):
        raise SourceError("no-ssh", "There is no ssh on PATH. Install OpenSSH's client.")
    pool = pool_of(setup)
    for host in hosts:
        pool.add(
            host, [ssh_route(host, args.ssh_config, remote_command(setup))], only(pool, frozenset(args.only), host)
        )
    return pool


def pool_of(setup: CommandContext) -> Pool:
    if (config := setup.args.ssh_config) and not (os.access(config, os.R_OK) and not config.is_dir()):
        raise GputopError("cannot-read", f"Cannot read {config}, which --ssh-config names.")
    return Pool(Origin(usd_per_hour=setup.config.price), setup.config.interval)


def remote_command(setup: CommandContext) -> str:
    return setup.args.remote_command or setup.config.remote_command or ""


def only(pool: Pool, indices: frozenset[int], name: str, first: Narrow = lambda sample, _: sample) -> Narrow:
    """What -o leaves of a host. Hosts differ, so one that lacks such a GPU is no error."""

    def narrow(sample: Sample, feed: FeedConnection) -> Sample:
        sample = first(sample, feed).on_gpus(indices)
        if missing := indices - {gpu.device.index for gpu in sample.gpus}:
            pool.note(name, f"There is no GPU {index_ranges(list(missing))} to show.")
        return sample

    return narrow if indices else first
