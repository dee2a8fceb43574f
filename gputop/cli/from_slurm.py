"""Open the source that --slurm-job names: one job's GPUs, on all its nodes."""

import os
import shlex
import sys
from functools import partial

from gputop.cli.context import CommandContext
from gputop.cli.from_ssh import filter_for_only, new_pool, remote_command
from gputop.collectors.fleet_source import FleetSource
from gputop.collectors.slurm.controller import JOB_ID, Gres, QueueEntry, environment, srun_route
from gputop.collectors.slurm.job import SlurmJob
from gputop.collectors.ssh.link import Route
from gputop.collectors.ssh.route import ssh_route
from gputop.errors import usage_error


def open_remote(context: CommandContext) -> FleetSource:
    """Return a live source that runs gputop on each node of the Slurm job."""
    job_id = context.args.slurm_job.strip()
    if not JOB_ID.fullmatch(job_id):
        forms = "4242, 4242_7 for a task of an array, or 4242+1 for a component"
        raise usage_error(f"{job_id!r:.40} is not the id of a Slurm job. Give {forms}.")
    pool = new_pool(context)
    gpu_filter_for_node = partial(filter_for_only, pool, frozenset(context.args.only))
    return SlurmJob(job_id, pool, partial(_routes_to_node, context), gpu_filter_for_node)


def _routes_to_node(
    context: CommandContext, queue_entry: QueueEntry, node: str, gres: Gres, is_this_host: bool
) -> list[Route]:
    """Return the ways to start gputop on one of the job's nodes, in the order to try them: locally, ssh, srun."""
    own_command = _command_for_this_python()
    command, via = remote_command(context) or own_command, context.args.slurm_via
    may_add_step = str(os.getuid()) in ("0", queue_entry.uid)  # only root and the job's owner may run srun in it
    routes = []
    if is_this_host and via is None:
        routes.append(Route("local", [], environment=environment(), command=own_command))
    if via != "srun":
        routes.append(ssh_route(node, context.args.ssh_config, command))
    if via == "srun" or (via is None and may_add_step):
        # Ask srun for all the job's GPUs on this node, and then for the fewest that it has on any node, since Slurm
        # 22.05 may refuse more. One try is enough if these are the same.
        gpu_requests = dict.fromkeys((gres.whole, gres.fewest))
        routes += [srun_route(queue_entry, node, gpus, command) for gpus in gpu_requests]
    return routes


def _command_for_this_python() -> str:
    """Return a shell command that starts this very installation of gputop, as a cluster's nodes often share files."""
    python = shlex.quote(sys.executable)
    # `cd /` keeps Python from importing a folder named gputop in the working folder.
    return f"[ -x {python} ] || exit 0; cd /; exec {python} -m gputop"
