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
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _escaped(found: re.Match[str]) -> str:
    return f"`{found[0]}`" if found["address"] else html.escape(found[0]) if found["entity"] else f"\\{found[0]}"


def _as_markdown(value: object) -> str:
    return value if isinstance(value, Verbatim) else _MARKDOWN.sub(_escaped, printable(str(value)).strip())


def _fenced(lines: Sequence[str]) -> Verbatim:
    code = "\n".join(map(printable, lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return Verbatim(f"{fence}\n{code}\n{fence}")


@cache
def _template(name: str) -> Template:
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
    runs = overview(sections) if len(sections) > 1 else None
    return _template(template).render(
        sections=sections,
        overview=runs,
        version=__version__,
        has_gpus=any(each.gpus.rows for each in sections),
        **context,
    )


def as_html(sections: Sequence[Section]) -> str:
    """The policy allows this one stylesheet, and nothing else: no script, no request."""
    style = (files(__package__) / "templates" / "page.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    return _rendered("page.html", sections, style=Markup(style), style_digest=digest)


def as_markdown(sections: Sequence[Section]) -> str:
    return _rendered("page.md", sections)
