"""Find the data that ships with gputop: the catalog and the demos."""

from pathlib import Path


def bundled(name: str) -> Path:
    """Return the path of a bundled data folder. It is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    installed = package / "data" / name
    return installed if installed.is_dir() else package.parent / name
