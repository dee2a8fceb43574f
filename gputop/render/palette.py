"""The colours of each style role, such as "warning". The background is the terminal's own, and 256 colours suffice."""

import os
import sys
from typing import NamedTuple

from rich.cells import cell_len

# role: (on dark, on light, without colour), in Rich's style syntax. Those for dark stay legible on light.
_ROLES: dict[str, tuple[str, ...]] = {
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
_TEXT_ON_DARK_RAMP = (245, 253, 255, 16, 16)  # the colour that is legible on each level


def _heat_roles() -> dict[str, tuple[str, ...]]:
    """Return two styles for each level of each colour ramp: "util-on3" colours the background, "util3" the text.

    Each has three variants: for a dark terminal, for a light one, and for one without colour.
    """
    roles: dict[str, tuple[str, ...]] = {}
    for name, (on_dark, on_light) in _RAMPS.items():
        for level in range(HEAT_LEVELS):
            roles[f"{name}-on{level}"] = (
                f"color({_TEXT_ON_DARK_RAMP[level]}) on color({on_dark[level]})",
                f"color(16) on color({on_light[level]})",
                "",
            )
            # As text, the faintest levels would be invisible, so a grey or a stronger level stands in.
            text_on_dark = on_dark[level] if level else 241
            roles[f"{name}{level}"] = f"color({text_on_dark})", f"color({on_light[max(level, 3)]})", ""
    return roles


def _ascii_for_braille(dots: int) -> str:
    """Return the ASCII character that is about as tall as the highest dot of a braille pattern."""
    row_bits_from_top = (0x09, 0x12, 0x24, 0xC0)
    return next((char for char, bits in zip("#+-_", row_bits_from_top) if dots & bits), " ")


_ROLES |= _heat_roles()
_ROLES["warning-on"] = ("bold color(16) on color(214)",) * 2 + ("bold reverse",)
_ROLES["critical-on"] = ("bold color(231) on color(160)",) * 2 + ("bold reverse",)
_TO_ASCII = str.maketrans("▁▂▃▄▅▆▇━╸·─–…▲●○✖▸▾×°┤└├│↑↓←→▶‖▏▽△◆★•┊╍▪═┅", "__..-=##=.-->!*ox>vx |`||^v<>>|_-+@#+:~]%*")
_TO_ASCII |= {0x2800 + dots: ord(_ascii_for_braille(dots)) for dots in range(256)}
_ON_DARK, _ON_LIGHT, _WITHOUT_COLOUR = range(3)  # the positions in a role's tuple


def _locale_is_c() -> bool:
    """Return whether the user's locale is C or POSIX, which promises no more than ASCII."""
    # Under the C locale Python itself sets LC_CTYPE to C.UTF-8, so that value says nothing about the terminal.
    ctype = os.environ.get("LC_CTYPE", "").replace("C.UTF-8", "")
    return (os.environ.get("LC_ALL") or ctype or os.environ.get("LANG")) in ("C", "POSIX")


def _background_is_light() -> bool:
    """Return whether the terminal reports a white background in COLORFGBG, whose last number is that colour."""
    return os.environ.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15")


class Appearance(NamedTuple):
    """What the terminal can show: Unicode or only ASCII, on a light or dark background, with or without colour."""

    ascii: bool = False
    light: bool = False
    colour: bool = True

    @classmethod
    def of_terminal(cls, ascii: bool, light: bool) -> "Appearance":
        """Return what suits this terminal, judged by its environment. `ascii` and `light` force those choices."""
        writes_utf = (sys.stdout.encoding or "").lower().startswith("utf")
        return cls(
            ascii=ascii or _locale_is_c() or not writes_utf,
            light=light or _background_is_light(),
            colour=not os.environ.get("NO_COLOR"),
        )

    def style(self, roles: str) -> str:
        """Return the Rich style for names of the palette's styles with spaces between, such as "selected warning"."""
        variant = _ON_LIGHT if self.light else _ON_DARK
        if not self.colour:
            variant = _WITHOUT_COLOUR
        return " ".join(_ROLES[role][variant] for role in roles.split()).strip() or "none"

    def text(self, text: str) -> str:
        """Return the text as it can be printed. In ASCII mode, other characters get stand-ins of the same width."""
        if not self.ascii or text.isascii():
            return text
        text = text.translate(_TO_ASCII)
        return text if text.isascii() else "".join(char if char.isascii() else "?" * cell_len(char) for char in text)
