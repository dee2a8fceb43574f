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
    did_you_mean,
    list_of,
    number_between,
    one_of,
)

RECORD_MB_RANGE = (0.1, 10**7)  # the lower bound holds a few samples of a crowded host


class Config(NamedTuple):
    """The settings of config.yaml, with their defaults. The field names are its keys."""

    interval: float = 1.0  # seconds between readings
    price: float | None = None  # dollars an hour for one of this machine's GPUs
    billing: str | None = None  # "rented", "owned" or "allocation"; None to infer it from the card and from Slurm
    available_gpus: tuple[str, ...] = ()  # if set, the only catalog ids that advice may suggest
    budget: float | None = None  # dollars an hour for a whole job
    mute: tuple[str, ...] = ()  # ids of rules whose advice is not shown
    ascii: bool = False
    light: bool = False
    readonly: bool = False
    history_mb: float = 256  # temporary disk space for the samples that the monitor can save
    record_folder: str | None = None
    record_mb: float = 1000  # the limit on the recorder's folder
    alert_command: str | tuple[str, ...] | None = None
    alert_severity: str = "warning"
    alert_timeout_s: float = 30
    remote_command: str | None = None


_KIND_OF_KEY = {
    "interval": number_between(0.1, 3600),  # the driver's counters refresh every 100 ms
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
    "record_mb": number_between(*RECORD_MB_RANGE),
    "alert_command": COMMAND,
    "alert_severity": one_of("critical", "warning", "suggestion", "info"),
    "alert_timeout_s": number_between(0.1, 3600),
    "remote_command": TEXT,
}


def config_folder() -> Path:
    """Return the folder of the user's config and catalog, which need not exist."""
    try:
        return platformdirs.user_config_path("gputop")
    except RuntimeError:  # the account has no home, as under `docker run -u`, and so no config
        return Path("/nonexistent/.config/gputop")


def load_config(catalog: Catalog, path: Path | None = None) -> Config:
    """Read and check the config at `path`, or else the default config.yaml. Only the default one may be absent."""
    if path is not None and not path.exists():
        raise GputopError("bad-config", f"{path}: no such file.")
    file = YamlFile(path or config_folder() / "config.yaml", "bad-config", is_named_by_user=path is not None)
    config = Config(**file.checked(file.entries, _KIND_OF_KEY))
    for card_id in config.available_gpus:
        if card_id not in catalog.cards:
            raise file.error(f"available_gpus: no GPU has the id {card_id!r}.{did_you_mean(card_id, catalog.cards)}")
    return config
