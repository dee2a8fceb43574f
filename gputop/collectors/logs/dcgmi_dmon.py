"""Logs of `dcgmi dmon`."""

import re
from functools import partial

from gputop.collectors.logs.columns import COLUMNS
from gputop.collectors.logs.dcgm import BY_SHORT_NAME, ENGINE_ACTIVE
from gputop.collectors.logs.rows import Cells, Layout, Split, layout_of, words_splitter
from gputop.collectors.logs.tabular import Tabular

_UNITS_LINE = re.compile(r"(?:^|\s)I[Dd](?:[\s,;]+[#%A-Za-z/]{1,5})*[\s,;]*$")
_GPU = re.compile(r"GPU(?=[\s,;])")
_ONLY_GRACT = "The log measures only GRACT, the time in which an engine was active. It is read as the utilization."
_GAP = re.compile(r"\s{2,}|\t")


def _by_gaps(line: str) -> Cells:
    """For a log with names, which have spaces in them."""
    return _GAP.split(line.strip())


def _without_gpu(split: Split, line: str) -> Cells:
    return split(_GPU.sub(" ", line, 1))


class DcgmiDmon(Tabular):
    name = "dcgmi-dmon"
    mark = re.compile(r"# ?(?:Entity|GPU)(?=[ \t,;]{1,40}[A-Z][A-Z0-9#]{4})")

    def header(self, line: str) -> Layout | None:
        found = self.mark.search(line)
        if not found:
            return None
        names = ["Entity", *re.findall(r"[\w#]+", line[found.end() :])]
        columns = [(names.index(name), column) for name, column in BY_SHORT_NAME.items() if name in names]
        split = partial(_without_gpu, _by_gaps if "DVNAM" in names else words_splitter(line[found.end() :]))
        columns.insert(0, (0, COLUMNS["index"]))
        if (layout := layout_of(split, names, columns)) or "GRACT" not in names:
            return layout
        self.notes += [_ONLY_GRACT] * (_ONLY_GRACT not in self.notes)
        return layout_of(split, names, [*columns, (names.index("GRACT"), ENGINE_ACTIVE)])

    def is_furniture(self, line: str) -> bool:
        return ("ID" in line or "Id" in line) and len(line) < 2000 and bool(_UNITS_LINE.search(line))
