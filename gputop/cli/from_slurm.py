"""--slurm-job: one job's GPUs, on all its nodes."""

import os
import shlex
import sys
from functools import partial

from gputop.cli.from_ssh import only, pool_of, remote_command
from gputop.cli.setup import CommandContext
from gputop.collectors.fleet_source import Remote
from gputop.collectors.slurm.controller import JOB_ID, Gres, Part, environment, srun_route
from gputop.collectors.slurm.job import SlurmJob
from gputop.collectors.ssh.link import Route
from gputop.collectors.ssh.route import ssh_route
from gputop.errors import GputopError


def open_remote(setup: CommandContext) -> Remote:
    job = setup.args.slurm_job.strip()
    if not JOB_ID.fullmatch(job):
        forms = "4242, 4242_7 for a task of an array, or 4242+1 for a component"
        raise GputopError("usage", f"{job!r:.40} is not the id of a Slurm job. Give {forms}.")
    pool = pool_of(setup)
    return SlurmJob(job, pool, partial(_routes, setup), partial(only, pool, frozenset(setup.args.only)))


def _routes(setup: CommandContext, part: Part, node: str, gres: Gres, is_here: bool) -> list[Route]:
    """A cluster's nodes share their files as a rule, so this very gputop is tried there too."""
    python = shlex.quote(sys.executable)
    own = f"[ -x {python} ] || exit 0; cd /; exec {python} -m gputop"  # not one that lies in the working folder
    command, via = remote_command(setup) or own, setup.args.slurm_via
    routes = [Route("local", [], environment=environment(), command=own)] if is_here and not via else []
    if via != "srun":
        routes.append(ssh_route(node, setup.args.ssh_config, command))
    if via == "srun" or (not via and str(os.getuid()) in ("0", part.uid)):  # only its owner may add a step to a job
        routes += (srun_route(part, node, gpus, command) for gpus in dict.fromkeys((gres.whole, gres.fewest)))
    return routes
