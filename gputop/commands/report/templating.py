"""Sections as HTML or Markdown. Every value that a template prints is escaped for its format, without being asked."""

import base64
import hashlib
import html
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from gputop import __version__
from gputop.commands.report.content import Section, overview
from gputop.privacy.redact import printable

_MARKDOWN = re.compile(
    r"(?P<address>(?<![\w.+@-])[\w.+-]*@[\w.+@-]*)"  # GitHub makes links of these even when they are escaped
    r"|(?P<entity>[<>&])"
    r"|[\\`*\[\]|~$#{}^]|(?<![^\W_])_|_(?![^\W_])"
    r"|:(?=[^\s\d])|/(?=/)|\.(?=[^\W\d])"  # what would make a link of an address, or an emoji
    r"|^[-+=]|(?<=\d)[.)](?=\s|$)"  # what would start a list or a heading
)


class Verbatim(str):
    """Markdown that is safe as it stands: a fenced block, or what a macro has escaped already."""


def _as_html(value: object) -> object:
    """Make the unprintable characters of a value harmless before a template prints it. Jinja then escapes it."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _escape_markdown(match: re.Match[str]) -> str:
    """Make one match of `_MARKDOWN` harmless: an address as code, `<>&` as entities, and the rest with a backslash."""
    if match["address"]:
        return f"`{match[0]}`"
    return html.escape(match[0]) if match["entity"] else f"\\{match[0]}"


def _as_markdown(value: object) -> str:
    """Escape a value that a template prints, so that Markdown shows it as plain text. `Verbatim` passes as it is."""
    return value if isinstance(value, Verbatim) else _MARKDOWN.sub(_escape_markdown, printable(str(value)).strip())


def _fenced(lines: Sequence[str]) -> Verbatim:
    """Return the lines as a Markdown code block, whose fence is longer than any run of backticks in them."""
    code = "\n".join(map(printable, lines))
    fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", code))])
    return Verbatim(f"{fence}\n{code}\n{fence}")


@cache
def _template(name: str) -> Template:
    """Load a template that escapes everything it prints, as HTML or as Markdown according to its file name."""
    is_html = name.endswith(".html")
    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=is_html,
        finalize=_as_html if is_html else _as_markdown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"fenced": _fenced, "verbatim": Verbatim}
    return environment.get_template(name)


def _rendered(template: str, sections: Sequence[Section], **context: object) -> str:
    """Fill in a template with the sections, and with an overview if there are several."""
    return _template(template).render(
        sections=sections,
        overview=overview(sections) if len(sections) > 1 else None,
        version=__version__,
        has_gpus=any(section.gpus.rows for section in sections),
        **context,
    )


def as_html(sections: Sequence[Section]) -> str:
    """Return the page as one HTML file. Its security policy allows its own stylesheet, and no script or request."""
    style = (files(__package__) / "templates" / "page.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    return _rendered("page.html", sections, style=Markup(style), style_digest=digest)


def as_markdown(sections: Sequence[Section]) -> str:
    """Return the page as Markdown, which has no charts."""
    return _rendered("page.md", sections)
