"""The user's defaults, from config.yaml. Flags override them."""

from pathlib import Path
from typing import NamedTuple

import platformdirs

from gputop.catalog import Catalog
from gputop.errors import GputopError
from gputop.rule_list import RULE_IDS
from gputop.yamlfile import (
    COMMAND,
    FULL_PATH,
    POSITIVE,
    SWITCH,
    TEXT,
    YamlFile,
    list_of,
    number_between,
    one_of,
    suggestion,
)

INTERVAL = number_between(0.1, 3600)  # the driver's counters refresh every 100 ms
RECORD_MB = (0.1, 10**7)  # the least holds a few samples of a crowded host


class Config(NamedTuple):
    interval: float = 1.0
    price: float | None = None
    billing: str | None = None  # None: judged from the card and from Slurm
    available_gpus: tuple[str, ...] = ()
    budget: float | None = None  # dollars an hour for a whole job
    mute: tuple[str, ...] = ()
    ascii: bool = False
    light: bool = False
    readonly: bool = False
    history_mb: float = 256
    record_folder: str | None = None
    record_mb: float = 1000
    alert_command: str | tuple[str, ...] | None = None
    alert_severity: str = "warning"
    alert_timeout_s: float = 30
    remote_command: str | None = None


_KEYS = {
    "interval": INTERVAL,
    "price": POSITIVE,
    "billing": one_of("rented", "owned", "allocation"),
    "available_gpus": list_of(TEXT),
    "budget": POSITIVE,
    "mute": list_of(one_of(*RULE_IDS)),
    "ascii": SWITCH,
    "light": SWITCH,
    "readonly": SWITCH,
    "history_mb": POSITIVE,
    "record_folder": FULL_PATH,
    "record_mb": number_between(*RECORD_MB),
    "alert_command": COMMAND,
    "alert_severity": one_of("critical", "warning", "suggestion", "info"),
    "alert_timeout_s": number_between(0.1, 3600),
    "remote_command": TEXT,
}


def config_folder() -> Path:
    try:
        return platformdirs.user_config_path("gputop")
    except RuntimeError:  # the account has no home, as under `docker run -u`, and so no config
        return Path("/nonexistent/.config/gputop")


def load_config(catalog: Catalog, path: Path | None = None) -> Config:
    if path is not None and not path.exists():
        raise GputopError("bad-config", f"{path}: no such file.")
    file = YamlFile(path or config_folder() / "config.yaml", "bad-config", is_named_by_user=path is not None)
    config = Config(**file.checked(file.entries, _KEYS))
    for card_id in config.available_gpus:
        if card_id not in catalog.cards:
            raise file.error(f"available_gpus: no GPU has the id {card_id!r}.{suggestion(card_id, catalog.cards)}")
    return config
