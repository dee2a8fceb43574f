"""What the flags and the config amount to."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gputop.advisor.session.session import Session
from gputop.catalog import Catalog
from gputop.config import Config, config_folder, load_config
from gputop.samples import Origin

if TYPE_CHECKING:
    from gputop.advisor.fleet.fleet import Fleet
    from gputop.render.palette import Appearance


class CommandContext(NamedTuple):
    args: argparse.Namespace
    config: Config
    catalog: Catalog

    @classmethod
    def of(cls, args: argparse.Namespace) -> "CommandContext":
        catalog = Catalog(config_folder())
        given = {key: value for key in ("interval", "ascii", "light", "readonly") if (value := getattr(args, key))}
        return cls(args, load_config(catalog, args.config)._replace(**given), catalog)

    @property
    def look(self) -> "Appearance":
        from gputop.render.palette import Appearance

        return Appearance.of_terminal(self.config.ascii, self.config.light)

    @property
    def users(self) -> tuple[str, ...]:
        from gputop.collectors.host.procfs import own_user

        return tuple(name or own_user() for name in self.args.user)

    @property
    def is_recorded(self) -> bool:
        args = self.args
        return any(flag is not None for flag in (args.file, args.demo, args.since, args.until, args.at, args.folder))

    @property
    def wants_screen(self) -> bool:
        args, on_terminal = self.args, sys.stdout.isatty() and sys.stdin.isatty() and os.environ.get("TERM") != "dumb"
        prints = args.command == "advise" or args.once or args.json or args.fail_on or args.export == "-"
        return on_terminal and not prints

    def session(self, recorded: Origin | None = None) -> Session:
        return Session(self._origin(recorded), self.config, self.catalog, self.users)

    def fleet(self, origin: Origin) -> "Fleet":
        from gputop.advisor.fleet.fleet import Fleet

        return Fleet(self._origin(origin), self.config, self.catalog, self.users)

    def _origin(self, recorded: Origin | None) -> Origin:
        """Flags override what a snapshot recorded. The config's price is for this machine, not for others' files."""
        args, origin = self.args, recorded or Origin(usd_per_hour=self.config.price)
        given = {
            "attached_pid": args.pid,
            "usd_per_hour": args.price,
            "batch_size": args.batch,
            "precision": args.precision,
        }
        return origin._replace(**{key: value for key, value in given.items() if value})

    def exit_status(self, *sessions: Session, notes: Sequence[str] = ()) -> int:
        from gputop.cli.checks import check_status

        return check_status(self.args.fail_on, sessions, notes)


def print_json(value: Any, one_line: bool = False) -> None:
    print(json.dumps(value, indent=None if one_line else 2, allow_nan=False, default=str), flush=True)
