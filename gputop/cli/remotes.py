"""The flags that name other machines. Each has a module that is imported only when it is given."""

import argparse
import importlib
from typing import TYPE_CHECKING, cast

from gputop.errors import GputopError

if TYPE_CHECKING:
    from gputop.cli.setup import CommandContext
    from gputop.collectors.fleet_source import Remote

MODULES = {"ssh": "from_ssh", "hosts": "from_ssh", "slurm_job": "from_slurm", "prometheus": "from_prometheus"}
_SETTINGS = {
    ("prometheus",): "selector step tenant token_file basic_auth_file ca_file cert_file key_file",
    ("ssh", "hosts", "slurm_job"): "ssh_config remote_command",
    ("slurm_job",): "slurm_via",
}


def check_source_flags(args: argparse.Namespace) -> None:
    """Without its source, a setting would leave the user looking at this machine in the belief that it is another."""
    for sources, settings in _SETTINGS.items():
        given = [name for name in settings.split() if getattr(args, name)]
        if given and all(getattr(args, source) is None for source in sources):
            told = f"--{given[0]} goes with {' or '.join(f'--{source}' for source in sources)}."
            raise GputopError("usage", told.replace("_", "-"))


def remote_modules(args: argparse.Namespace) -> set[str]:
    return {module for flag, module in MODULES.items() if getattr(args, flag) is not None}


def remote_of(setup: "CommandContext") -> "Remote":
    (module,) = remote_modules(setup.args)
    return cast("Remote", importlib.import_module(f"gputop.cli.{module}").open_remote(setup))
