"""Find the libraries that a process has loaded, and the versions of the packages installed beside them."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gputop.collectors.host.procfs import read_whole
from gputop.collectors.jobs.files import path_for

_LIBRARIES = {  # a part of the path of each one's compiled code
    "torch": b"/libtorch_python.so",
    "jax": b"/jaxlib/",
    "tensorflow": b"/libtensorflow_framework.so",
    "flash-attn": b"/flash_attn_",
    "bitsandbytes": b"/libbitsandbytes_",
    "nccl": b"/libnccl.so",
}
_TORCH_CODE = b"/torch/lib/libtorch_python.so"
_VERSIONED_PACKAGE = r"(trl|transformers)-(\d{1,4})\.(\d{1,4})\b.*\.dist-info"  # those whose defaults have changed


class Libraries(NamedTuple):
    """What a process has loaded."""

    names: Sequence[str]
    packages_folder: str | None  # the site-packages that its PyTorch came from
    versions: Mapping[str, tuple[int, ...]]


def read_libraries(pid: int) -> Libraries:
    """Return what a process has loaded. It is empty if its memory map cannot be read."""
    maps = read_whole(f"/proc/{pid}/maps")
    names = [name for name, path_part in _LIBRARIES.items() if path_part in maps]
    before, is_loaded, _ = maps.partition(_TORCH_CODE)
    if not is_loaded:
        return Libraries(names, None, {})
    start_of_line = before.rpartition(b"\n")[2]
    folder = os.fsdecode(start_of_line[start_of_line.find(b"/") :])
    return Libraries(names, folder, _versions(path_for(pid, folder)))


def _versions(packages_folder: str) -> dict[str, tuple[int, ...]]:
    """Return the major and minor version of each package in a folder whose defaults depend on them."""
    with contextlib.suppress(OSError):
        matches = (re.fullmatch(_VERSIONED_PACKAGE, name) for name in os.listdir(packages_folder))
        return {match[1]: (int(match[2]), int(match[3])) for match in matches if match}
    return {}
