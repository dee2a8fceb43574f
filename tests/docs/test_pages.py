"""The README and the docs link to pages that exist, and name the commands and benchmarks that exist."""

import re

from benchmarks.__main__ import GROUPS
from benchmarks.__main__ import PAGES as FIGURE_PAGES
from benchmarks.tables import MARKED_TABLE, find_tables
from gputop.cli.command_list import COMMANDS
from tests.support import ROOT

README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
BENCHMARKS = [benchmark for group in GROUPS.values() for benchmark in group]


def prose(page):
    """Return a page's text without its fenced code, in which nothing is a link or a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """Yield the file and the anchor, which may be empty, of each link from a page into the repository."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_leads_to_a_file_and_heading_that_exist():
    broken = [
        f"{page.relative_to(ROOT)} links to {target}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links(README)}
    assert [page for page in PAGES if page != README and page.resolve() not in linked] == []


def test_the_docs_name_every_command():
    text = "".join(page.read_text() for page in PAGES)
    assert [command for command in COMMANDS if f"gputop {command}" not in text] == []


def test_make_bench_runs_every_benchmark_that_the_docs_cite():
    cited = {module for page in PAGES for module in re.findall(r"-m benchmarks\.([\w.]*\w)", page.read_text())}
    assert cited - {benchmark.module for benchmark in BENCHMARKS} <= {"fuzz"}  # `make fuzz` runs that one


def test_each_marker_names_one_listed_benchmark_and_has_a_table_under_it():
    names = [benchmark.name for benchmark in BENCHMARKS]
    for page in PAGES:
        text = prose(page)
        marked = [match["name"] for match in MARKED_TABLE.finditer(text)]
        assert len(marked) == len(re.findall(r"^<!-- *benchmark", text, re.MULTILINE)), page
        assert [name for name in marked if names.count(name) != 1] == []
        assert page in FIGURE_PAGES or not marked, f"--write does not update {page}"


def test_every_table_of_figures_stands_under_a_marker():
    for page in FIGURE_PAGES:
        unmarked = find_tables(MARKED_TABLE.sub("", page.read_text()))
        assert [row for table in unmarked for row in table.rows if re.search(r"\| [-+]?\d", row)] == []
