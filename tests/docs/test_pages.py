import re

from benchmarks.__main__ import GROUPS
from gputop.cli.command_list import COMMANDS
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


def test_the_readme_leads_to_every_page_and_the_docs_name_every_command():
    readme, text = PAGES[0].read_text(), "".join(page.read_text() for page in PAGES)
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)}" not in readme] == []
    assert [command for command in COMMANDS if f"gputop {command}" not in text] == []


def test_make_bench_runs_every_benchmark_that_the_docs_cite():
    cited = {name for page in PAGES for name in re.findall(r"-m benchmarks\.([\w.]*\w)", page.read_text())}
    listed = [each for group in GROUPS.values() for each in group]
    assert cited - {each.name for each in listed} == {"fuzz"}  # `make fuzz`
    assert all((ROOT / f"docs/{each.page}.md").exists() for each in listed)
