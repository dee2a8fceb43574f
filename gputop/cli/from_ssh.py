"""Open the source that --ssh and --hosts name: other machines, through the system's ssh."""

import os
import shutil

from gputop.cli.context import CommandContext
from gputop.collectors.fleet_source import FleetSource
from gputop.collectors.ssh.feed import FeedConnection
from gputop.collectors.ssh.hostlist import expand_hosts, read_host_file
from gputop.collectors.ssh.link import SampleFilter
from gputop.collectors.ssh.pool import LinkPool
from gputop.collectors.ssh.route import ssh_route
from gputop.errors import GputopError, SourceError
from gputop.samples import Origin, Sample
from gputop.units import index_ranges


def open_remote(context: CommandContext) -> FleetSource:
    """Return a live source that runs gputop on each of the named hosts."""
    args = context.args
    host_lists = list(args.ssh or ())
    if args.hosts:
        host_lists += read_host_file(args.hosts)
    hosts = expand_hosts(host_lists)
    if not hosts:
        raise GputopError("bad-host", f"{args.hosts or '--ssh'} names no host.")
    if not shutil.which("ssh"):
        raise SourceError("no-ssh", "There is no ssh on PATH. Install OpenSSH's client.")
    pool = new_pool(context)
    for host in hosts:
        route = ssh_route(host, args.ssh_config, remote_command(context))
        pool.add(host, [route], filter_for_only(pool, frozenset(args.only), host))
    return pool


def new_pool(context: CommandContext) -> LinkPool:
    """Return a pool of connections with no hosts yet. Raise an error if --ssh-config cannot be read."""
    ssh_config = context.args.ssh_config
    if ssh_config and (not os.access(ssh_config, os.R_OK) or ssh_config.is_dir()):
        raise GputopError("cannot-read", f"Cannot read {ssh_config}, which --ssh-config names.")
    return LinkPool(Origin(usd_per_hour=context.config.price), context.config.interval)


def remote_command(context: CommandContext) -> str:
    """Return the user's command for starting gputop on another host, or "" to use the default."""
    return context.args.remote_command or context.config.remote_command or ""


def filter_for_only(
    pool: LinkPool, indices: frozenset[int], host: str, first_filter: SampleFilter = lambda sample, _: sample
) -> SampleFilter:
    """Return a filter for a host's samples that applies `first_filter`, and then keeps only the GPUs of -o.

    Hosts differ, so one that lacks such a GPU gets a note, and not an error.
    """

    def keep_chosen_gpus(sample: Sample, feed: FeedConnection) -> Sample:
        sample = first_filter(sample, feed).on_gpus(indices)
        if missing := indices - {gpu.device.index for gpu in sample.gpus}:
            pool.note(host, f"There is no GPU {index_ranges(list(missing))} to show.")
        return sample

    return keep_chosen_gpus if indices else first_filter
