"""Find the libraries that a process has loaded, and the versions of the packages installed beside them."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gputop.collectors.jobs.files import path_for

_LIBRARIES = {  # a part of the path of each one's compiled code
    "torch": b"/libtorch_python.so",
    "jax": b"/jaxlib/",
    "tensorflow": b"/libtensorflow_framework.so",
    "flash-attn": b"/flash_attn_",
    "bitsandbytes": b"/libbitsandbytes_",
    "nccl": b"/libnccl.so",
}
_PACKAGES_FOLDER = rb" (/[^\n]*?/(?:site|dist)-packages)/"
MAX_FOLDERS = 16
_VERSIONED_PACKAGE = r"(trl|transformers)-(\d{1,4})\.(\d{1,4})\b.*\.dist-info"  # those whose defaults have changed


class Libraries(NamedTuple):
    """What a process has loaded."""

    names: Sequence[str]
    packages_folder: str | None  # the site-packages that its compiled code came from
    versions: Mapping[str, tuple[int, ...]]


def read_libraries(pid: int, environment: Mapping[str, str]) -> Libraries:
    """Return what a process has loaded. It is empty if its memory map cannot be read."""
    try:
        maps = Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        maps = b""
    names = [name for name, path_part in _LIBRARIES.items() if path_part in maps]
    if "torch" not in names:
        return Libraries(names, None, {})
    loaded_from = [os.fsdecode(folder) for folder in dict.fromkeys(re.findall(_PACKAGES_FOLDER, maps))]
    folders = [*filter(None, environment.get("PYTHONPATH", "").split(":")), *loaded_from][:MAX_FOLDERS]
    installed = {package for folder in folders for package in _packages_in(path_for(pid, folder))}
    copies = Counter(name for name, _ in installed)  # of two versions of a package, either may be the one in use
    versions = {name: version for name, version in installed if copies[name] == 1}
    return Libraries(names, next(iter(loaded_from), None), versions)


def _packages_in(folder: str) -> list[tuple[str, tuple[int, ...]]]:
    """Return the name, and the major and minor version, of each package in a folder whose defaults depend on them."""
    with contextlib.suppress(OSError):
        matches = (re.fullmatch(_VERSIONED_PACKAGE, name) for name in os.listdir(folder))
        return [(match[1], (int(match[2]), int(match[3]))) for match in matches if match]
    return []
