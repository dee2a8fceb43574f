"""What a command works with: its arguments, the config and the catalog, and the sessions that are made from them."""

import argparse
import json
import math
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gputop.advisor.session.session import Session
from gputop.catalog import Catalog
from gputop.config import Config, config_folder, load_config
from gputop.privacy.redact import printable
from gputop.samples import Origin

if TYPE_CHECKING:
    from gputop.advisor.fleet.fleet import Fleet
    from gputop.render.palette import Appearance

_FLAGS_THAT_OVERRIDE_CONFIG = ("interval", "ascii", "light", "readonly")


class CommandContext(NamedTuple):
    """A command's parsed arguments, with the user's config and catalog."""

    args: argparse.Namespace
    config: Config
    catalog: Catalog

    @classmethod
    def of(cls, args: argparse.Namespace) -> "CommandContext":
        """Load the catalog and the config, and override the config with the flags that were given."""
        catalog = Catalog(config_folder())
        overrides = {key: getattr(args, key) for key in _FLAGS_THAT_OVERRIDE_CONFIG if getattr(args, key)}
        return cls(args, load_config(catalog, args.config)._replace(**overrides), catalog)

    @property
    def appearance(self) -> "Appearance":
        """The colours and characters to print with, given the terminal and the config."""
        from gputop.render.palette import Appearance

        return Appearance.of_terminal(self.config.ascii, self.config.light)

    @property
    def users(self) -> tuple[str, ...]:
        """The users whose jobs to show, or none for everyone's. A bare -u stands for the current user."""
        from gputop.collectors.host.procfs import own_user

        return tuple(name or own_user() for name in self.args.user)

    @property
    def duration_s(self) -> float:
        """The value of --duration, or infinity if it is not given."""
        return math.inf if self.args.duration is None else float(self.args.duration)

    @property
    def is_recorded(self) -> bool:
        """Whether the flags name a file, a demo or a past period, and not a live source."""
        args = self.args
        return any(flag is not None for flag in (args.file, args.demo, args.since, args.until, args.at, args.folder))

    @property
    def wants_advice(self) -> bool:
        """Whether to print a summary of advice, as `advise` and --fail-on do, and not a picture of the monitor."""
        return bool(self.args.prints_advice or self.args.fail_on)

    @property
    def streams_to_stdout(self) -> bool:
        """Whether standard output carries a stream of reports or samples, and so can take no final result."""
        return bool(self.args.follow or self.args.export == "-")

    @property
    def wants_screen(self) -> bool:
        """Whether to open the interactive screen: there is a terminal, and no flag asks for printed output."""
        has_terminal = sys.stdout.isatty() and sys.stdin.isatty() and os.environ.get("TERM") != "dumb"
        prints_output = self.wants_advice or self.streams_to_stdout or self.args.once or self.args.json
        return has_terminal and not prints_output

    def new_session(self, recorded: Origin | None = None) -> Session:
        """Return an empty session, which gathers one host's samples and advises on them.

        `recorded` is the header of the recording that it is for, or None for this machine live.
        """
        return Session(self._origin(recorded), self.config, self.catalog, self.users)

    def new_fleet(self, origin: Origin) -> "Fleet":
        """Return an empty Fleet, which gathers several hosts' samples. `origin` says how the samples are made."""
        from gputop.advisor.fleet.fleet import Fleet

        return Fleet(self._origin(origin), self.config, self.catalog, self.users)

    def _origin(self, recorded: Origin | None) -> Origin:
        """Return the facts about where the samples come from, with -p, --price, --batch and --precision applied.

        They start from a recording's header, `recorded`, or else describe this machine.
        """
        # The config's price is this machine's, so it does not apply to a recording that may come from another.
        origin = recorded or Origin(usd_per_hour=self.config.price)
        from_flags = {
            "attached_pid": self.args.pid,
            "usd_per_hour": self.args.price,
            "batch_size": self.args.batch,
            "precision": self.args.precision,
        }
        return origin._replace(**{key: value for key, value in from_flags.items() if value})

    def exit_status(self, *sessions: Session, notes: Sequence[str] = ()) -> int:
        """Return the exit status that --fail-on gives these sessions, which is 0 without that flag."""
        from gputop.cli.exit_status import check_status

        return check_status(self.args.fail_on, sessions, notes)


def print_json(value: Any, one_line: bool = False) -> None:
    """Print `value` as strict JSON, and flush it so that a reading script gets it at once."""
    print(json.dumps(value, indent=None if one_line else 2, allow_nan=False, default=str), flush=True)


def print_notes(notes: Iterable[str]) -> None:
    """Print each note on a line of standard error."""
    sys.stderr.writelines(f"gputop: {printable(note)}\n" for note in notes)
