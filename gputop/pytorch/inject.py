"""The environment under which a command's Python processes load the probe."""

import os
from collections.abc import Mapping
from pathlib import Path

SITE = Path(__file__).with_name("site")  # holds sitecustomize.py and the probe, and nothing else that could be imported


def with_probe(environment: Mapping[str, str], feed: Path) -> dict[str, str]:
    """Return a copy of the environment in which every Python process loads gputop's probe, which times its steps.

    `SITE` holds a sitecustomize.py that does the loading. The probe writes its reports into the folder `feed`.
    """
    paths = [str(SITE), *filter(None, [environment.get("PYTHONPATH")])]
    return {**environment, "PYTHONPATH": os.pathsep.join(paths), "GPUTOP_FEED": str(feed)}
