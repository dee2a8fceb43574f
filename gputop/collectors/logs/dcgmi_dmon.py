"""Logs of `dcgmi dmon`."""

import re
from functools import partial

from gputop.collectors.logs.columns import COLUMNS
from gputop.collectors.logs.dcgm import BY_SHORT_NAME, ENGINE_ACTIVE
from gputop.collectors.logs.rows import Cells, Layout, Split, layout_of, words_splitter
from gputop.collectors.logs.tabular import TabularFormat

_UNITS_LINE = re.compile(r"(?:^|\s)I[Dd](?:[\s,;]+[#%A-Za-z/]{1,5})*[\s,;]*$")
_GPU = re.compile(r"GPU(?=[\s,;])")
_ONLY_GRACT = "The log measures only GRACT, the time in which an engine was active. It is read as the utilization."
_GAP = re.compile(r"\s{2,}|\t")


def _split_at_wide_gaps(line: str) -> Cells:
    """Split a line at tabs and runs of spaces, so that a GPU's name with single spaces stays one cell."""
    return _GAP.split(line.strip())


def _split_without_gpu_word(split: Split, line: str) -> Cells:
    """Split a line that begins like `GPU 0`, so that its first cell is only the index."""
    return split(_GPU.sub(" ", line, 1))


class DcgmiDmon(TabularFormat):
    """The format of `dcgmi dmon`, whose columns have short names such as GPUTL."""

    name = "dcgmi-dmon"
    signature = re.compile(r"# ?(?:Entity|GPU)(?=[ \t,;]{1,40}[A-Z][A-Z0-9#]{4})")

    def header(self, line: str) -> Layout | None:
        match = self.signature.search(line)
        if not match:
            return None
        headings_text = line[match.end() :]
        names = ["Entity", *re.findall(r"[\w#]+", headings_text)]
        columns = [(0, COLUMNS["index"])]
        columns += [(names.index(name), column) for name, column in BY_SHORT_NAME.items() if name in names]
        has_gpu_names = "DVNAM" in names
        split = partial(
            _split_without_gpu_word, _split_at_wide_gaps if has_gpu_names else words_splitter(headings_text)
        )
        layout = layout_of(split, names, columns)
        if layout or "GRACT" not in names:
            return layout
        # The log has no other measurement, so the graphics engine's active time stands in for the utilization.
        if _ONLY_GRACT not in self.notes:
            self.notes.append(_ONLY_GRACT)
        return layout_of(split, names, [*columns, (names.index("GRACT"), ENGINE_ACTIVE)])

    def is_decoration(self, line: str) -> bool:
        """Return whether this is the line of units under the header, which begins with ID."""
        could_match = ("ID" in line or "Id" in line) and len(line) < 2000  # spares most lines the slower pattern
        return could_match and bool(_UNITS_LINE.search(line))
