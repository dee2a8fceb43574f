"""The flags that name other machines. Each has a module in this package, which is imported only if it is given."""

import argparse
import importlib
from typing import TYPE_CHECKING, cast

from gputop.errors import usage_error

if TYPE_CHECKING:
    from gputop.cli.context import CommandContext
    from gputop.collectors.fleet_source import FleetSource

_MODULE_OF_FLAG = {"ssh": "from_ssh", "hosts": "from_ssh", "slurm_job": "from_slurm", "prometheus": "from_prometheus"}
# For each set of flags that name a source, the flags that only adjust that source.
_SETTINGS_OF_SOURCES = {
    ("prometheus",): "selector step tenant token_file basic_auth_file ca_file cert_file key_file",
    ("ssh", "hosts", "slurm_job"): "ssh_config remote_command",
    ("slurm_job",): "slurm_via",
}


def check_remote_settings(args: argparse.Namespace) -> None:
    """Refuse a flag such as --tenant without the flag that it adjusts, such as --prometheus.

    Otherwise gputop would show this machine, and the user would take it for the remote one.
    """
    for sources, settings in _SETTINGS_OF_SOURCES.items():
        given_settings = [name for name in settings.split() if getattr(args, name)]
        if given_settings and all(getattr(args, source) is None for source in sources):
            source_flags = " or ".join(f"--{source}" for source in sources)
            raise usage_error(f"--{given_settings[0]} goes with {source_flags}.".replace("_", "-"))


def remote_modules(args: argparse.Namespace) -> set[str]:
    """Return the names of the modules for the remote sources in `args`. It is empty if the flags name none."""
    return {module for flag, module in _MODULE_OF_FLAG.items() if getattr(args, flag) is not None}


def open_remote(context: "CommandContext") -> "FleetSource":
    """Return the live source of other machines' samples that the flags name."""
    (module,) = remote_modules(context.args)
    return cast("FleetSource", importlib.import_module(f"gputop.cli.{module}").open_remote(context))
