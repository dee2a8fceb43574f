"""The examples in the README and the docs, as they are written there."""

import re

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def code_blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def shell_commands():
    """Every distinct line of a shell block that calls gputop, without its comment."""
    lines = [line for page in PAGES for block in code_blocks(page.read_text(), "sh") for line in block.splitlines()]
    commands = [line.partition("  #")[0].strip() for line in lines]
    return sorted({command for command in commands if re.search(r"(^|\$\()gputop\b", command)})
