"""Logs of `dcgmi dmon`."""

import re

from gputop.snapshot.importers.columns import COLUMNS
from gputop.snapshot.importers.dcgm import BY_SHORT_NAME
from gputop.snapshot.importers.rows import Cells, Layout, layout_of
from gputop.snapshot.importers.tabular import Tabular

_UNITS_LINE = re.compile(r"(?:^|\s)I[Dd](?:[\s,;]+[#%A-Za-z/]{1,5})*[\s,;]*$")
_GAP = re.compile(r"\s{2,}|\t")


def _by_spaces(line: str) -> Cells:
    return line.replace("GPU ", " ", 1).split()


def _by_gaps(line: str) -> Cells:
    """For a log with names, which have spaces in them."""
    return _GAP.split(line.replace("GPU ", " ", 1).strip())


class DcgmiDmon(Tabular):
    name = "dcgmi-dmon"
    mark = re.compile(r"# ?(?:Entity|GPU)(?=[ \t]{1,40}[A-Z][A-Z0-9#]{4})")

    def header(self, line: str) -> Layout | None:
        found = self.mark.search(line)
        if not found:
            return None
        names = ["Entity", *line[found.end() :].split()]
        columns = [(names.index(name), column) for name, column in BY_SHORT_NAME.items() if name in names]
        return layout_of(_by_gaps if "DVNAM" in names else _by_spaces, names, [(0, COLUMNS["index"]), *columns])

    def is_furniture(self, line: str) -> bool:
        return ("ID" in line or "Id" in line) and len(line) < 2000 and bool(_UNITS_LINE.search(line))
