"""What each role looks like. The background is the terminal's own, and 256 colours are enough."""

import os
import sys
from typing import NamedTuple

from rich.cells import cell_len

# role: (on dark, on light, without colour), in Rich's style syntax. Those for dark stay legible on light.
_ROLES = {
    "bold": ("bold",) * 3,
    "heading": ("bold",) * 3,
    "dim": ("color(245)", "color(242)", "dim"),
    "faint": ("color(239)", "color(250)", "dim"),
    "util": ("color(41)", "color(28)", ""),
    "util-past": ("color(29)", "color(72)", "dim"),
    "util-fill": ("color(22)", "color(151)", "dim"),
    "memory": ("color(39)", "color(26)", ""),
    "memory-past": ("color(25)", "color(74)", "dim"),
    "memory-fill": ("color(24)", "color(153)", "dim"),
    "power": ("color(141)", "color(92)", ""),
    "power-past": ("color(97)", "color(140)", "dim"),
    "power-fill": ("color(60)", "color(183)", "dim"),
    "counter": ("color(37)", "color(30)", ""),
    "good": ("color(41)", "color(28)", ""),
    "info": ("color(245)", "color(242)", "dim"),
    "suggestion": ("color(38)", "color(31)", ""),
    "warning": ("color(214)", "color(130)", "bold"),
    "critical": ("color(203)", "color(160)", "bold"),
    "code": ("color(73)", "color(24)", "italic"),
    "key": ("bold color(38)", "bold color(31)", "bold"),
    "brand": ("bold color(41)", "bold color(28)", "bold"),
    "banner": ("bold color(16) on color(179)", "bold color(16) on color(222)", "bold reverse"),
    "chosen": ("bold reverse",) * 3,
    "selected": ("color(255) on color(236)", "color(16) on color(254)", "reverse"),
}
HEAT_LEVELS = 5
_RAMPS = {  # for a heat map, from little to much: on dark, and on light
    "util": ((236, 22, 28, 35, 78), (254, 194, 157, 114, 35)),
    "waste": ((236, 58, 94, 172, 214), (254, 230, 223, 215, 208)),
    "memory": ((236, 24, 25, 32, 39), (254, 195, 153, 117, 39)),
    "power": ((236, 60, 61, 98, 141), (254, 189, 183, 141, 135)),
    "counter": ((236, 23, 30, 37, 44), (254, 195, 152, 116, 37)),
}
for _hue, (_dark, _light) in _RAMPS.items():
    for _level, _ink in enumerate((245, 253, 255, 16, 16)):
        _ROLES[f"{_hue}-on{_level}"] = (
            f"color({_ink}) on color({_dark[_level]})",
            f"color(16) on color({_light[_level]})",
            "",
        )
        _ROLES[f"{_hue}{_level}"] = f"color({_dark[_level] if _level else 241})", f"color({_light[max(_level, 3)]})", ""
_ROLES["warning-on"] = ("bold color(16) on color(214)",) * 2 + ("bold reverse",)
_ROLES["critical-on"] = ("bold color(231) on color(160)",) * 2 + ("bold reverse",)
_BRAILLE_ROWS = (0x09, 0x12, 0x24, 0xC0)
_TO_ASCII = str.maketrans(
    "▁▂▃▄▅▆▇━╸·─–…▲●○✖▸▾×°┤└├│↑↓←→▶‖▏▽△◆★•┊╍▪═┅", "__..-=##=.-->!*ox>vx |`||^v<>>|_-+@#+:~]%*"
) | {
    0x2800 + dots: ord(next((char for char, row in zip("#+-_", _BRAILLE_ROWS) if dots & row), " "))
    for dots in range(256)
}


class Appearance(NamedTuple):
    ascii: bool = False
    light: bool = False
    colour: bool = True

    @classmethod
    def of_terminal(cls, ascii: bool, light: bool) -> "Appearance":
        every, text, language = (os.environ.get(name, "") for name in ("LC_ALL", "LC_CTYPE", "LANG"))
        is_c = (every or text.replace("C.UTF-8", "") or language) in ("C", "POSIX")  # Python sets that in place of C
        return cls(
            ascii or is_c or not (sys.stdout.encoding or "").lower().startswith("utf"),
            light or os.environ.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15"),
            not os.environ.get("NO_COLOR"),
        )

    def style(self, roles: str) -> str:
        column = int(self.light) if self.colour else 2
        return " ".join(_ROLES[role][column] for role in roles.split()).strip() or "none"

    def text(self, text: str) -> str:
        """As wide as it was."""
        if not self.ascii or text.isascii():
            return text
        text = text.translate(_TO_ASCII)
        return text if text.isascii() else "".join(char if char.isascii() else "?" * cell_len(char) for char in text)
