import errno
import json
import re
from itertools import accumulate
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from gputop.cli.main import main
from gputop.commands import report
from gputop.commands.report.series import MAX_BUCKETS
from gputop.commands.report.templating import _as_markdown, _fenced
from gputop.privacy.redact import mask_command, printable, words_of
from scripts.simulate import A100, RTX4090, Work, level, simulate, square
from tests.commands.report.pages import HOSTILE, Parsed, hostile_snapshot, snapshot, written
from tests.support import without_processes

MARKDOWN = MarkdownIt("gfm-like")  # with raw HTML, tables and bare links
TRAINING = Work("python train.py", level(95), level(20000))


def log(name="run.csv", seconds=range(121), util=lambda _: 90):
    rows = (
        f"2026/01/31 {t // 3600:02}:{t // 60 % 60:02}:{t % 60:02}.000, Tesla T4, {util(t)} %, 60 W\n" for t in seconds
    )
    Path(name).write_text("timestamp, name, utilization.gpu [%], power.draw [W]\n" + "".join(rows))
    return name


def heights(path):
    """Of a path's points, in percent of its lane."""
    ys = re.findall(r"-?\d+", path)[1::2]
    return [100 - y for y in accumulate(map(int, ys))]


def test_the_page_gives_the_verdict_first_and_then_advice_charts_and_provenance():
    page = Parsed(written("--demo", "starved"))
    order = [
        "Simulated",
        "for its data loader",
        "Goodput",
        "list price",
        "CUDA 13.0",
        "--workers",
        "Utilization",
        "Jobs",
    ]
    places = [page.text.index(words, page.text.index("Demo starved", 40)) for words in order]
    assert places == sorted(places)
    assert {"Seen", "Do", "Gain", "Sure", "Memory", "Power", "Phases", "Events"} <= set(page.texts)
    assert page.of_class("periodic") and page.of_class("event warning")


@pytest.mark.parametrize("output", ["page.html", "page.md"])
def test_the_figures_are_those_of_the_log(output, capsys):
    page = written(log(), "--price", "30", "--json", output=output).replace("\\", "")
    (run,) = json.loads(capsys.readouterr().out)["runs"]
    assert (run["goodput_pct"], run["gpu_s"], run["cost_usd"], run["energy_j"]) == (100, 120, 1, 7200)
    assert all(words in page for words in ("$1.00", "your price", "~2.0 Wh", "2026-01-31 00:00 to 00:02"))
    assert "~$1.00" not in page and "Simulated" not in page


def test_the_page_names_the_commit_of_the_job():
    samples = (
        sample._replace(processes=tuple(process._replace(git_commit="c0ffee" * 6) for process in sample.processes))
        for sample in simulate(A100, 1, [TRAINING], 4)
    )
    assert "c0ffee" * 6 in Parsed(written(snapshot("run.jsonl.gz", samples))).texts


def test_a_log_without_a_clock_has_no_date_and_only_estimates():
    Path("bare.csv").write_text("utilization.gpu [%], power.draw [W]\n" + "90 %, 60 W\n" * 61)
    page = Parsed(written("bare.csv", "--interval", "2", "--price", "30"))
    assert "~$1.00" in page.texts and "the clock is assumed" in page.text and "1970" not in page.text


def test_an_owned_card_has_gpu_hours_and_no_dollars():
    page = Parsed(written(snapshot("own.jsonl.gz", simulate(RTX4090, 1, [TRAINING], 36, 2))))
    assert "0.0100" in page.texts and "Cost" not in page.texts and "$" not in page.text


def test_one_reading_is_a_dot_and_its_totals_are_unknown():
    page = Parsed(written(log(seconds=[0])))
    assert heights(page.of_class("dots")[0]["d"]) == [90, 90]
    assert [page.texts[page.texts.index(name) + 1] for name in ("Goodput", "Cost", "Energy")] == ["–"] * 3


def test_a_long_log_keeps_its_spike_and_its_hole_in_few_points():
    seconds = [*range(700), *range(1400, 2100)]
    page = Parsed(written(log(seconds=seconds, util=lambda t: 100 if t == 345 else 40 + t % 7)))
    line, band = page.of_class("line")[0]["d"], page.of_class("spread")[0]["d"]
    assert line.count("M") == 2 and "33% of the period has no readings" in page.text
    assert max(heights(band.split("z")[0])) == 100 and max(heights(line.split("M")[1])) < 60
    assert len(heights(band)) <= 2 * MAX_BUCKETS


def test_several_files_have_an_overview_and_are_told_apart():
    for folder in "ab":
        Path(folder).mkdir()
    page = Parsed(written(log("a/run.csv"), log("b/run.csv", util=lambda _: 0)))
    assert [a["href"] for tag, a in page.tags if tag == "a"] == [f"#{a['id']}" for _, a in page.tags if "id" in a]
    assert [page.texts[page.texts.index(name) + 1] for name in ("a/run.csv", "b/run.csv")] == ["100%", "0%"]


def test_what_a_log_shows_on_each_of_its_gpus_is_said_once():
    works = [TRAINING._replace(util_pct=square(100, 6, 0.3), gpus=(gpu,), start_s=20 + 3 * gpu) for gpu in range(3)]
    page = written(snapshot("log.gz", without_processes(simulate(A100, 3, works, 150))), output="page.md")
    assert len(re.findall(r"^#### . The GPU waits .*GPU 0-2\)$", page, re.M)) == page.count("The GPU waits") - 2 == 1
    assert re.findall(r"\| (\S+) \| . Work began", page) == ["0-2"]


def test_only_the_asked_gpus_and_their_jobs_are_shown():
    works = [TRAINING, TRAINING._replace(command="python other.py", gpus=(1,))]
    page = written(snapshot("two.jsonl.gz", simulate(A100, 2, works, 20, 2)), "--only", "1")
    assert "other.py" in page and "train.py" not in page and "GPU 0" not in page


def test_another_users_commands_stay_off_the_page():
    other = TRAINING._replace(command="python other.py", gpus=(1,), user="bob", start_s=20)
    name = snapshot("two.jsonl.gz", simulate(A100, 2, [TRAINING._replace(user="ada"), other], 60))
    assert "other.py" in written(name) and "other.py" not in written(name, "-u", "ada")


def test_without_output_html_gets_the_name_of_its_file_and_markdown_is_printed(capsys):
    assert main(["report", log(), "--markdown"]) == 0 and capsys.readouterr().out.startswith("# gputop report")
    assert main(["report", "run.csv", "--json"]) == 0 and not Path("run.html").exists()
    assert main(["report", "run.csv"]) == 0 and Path("run.html").read_bytes().startswith(b"<!doctype html>")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.csv --output kept.html", "exists already"),
        ("run.csv --output link.html --force", "which it is made from"),
        ("missing.csv --output no/page.html", "its folder does not exist"),
        ("run.csv --output config", "is a folder"),
        ("run.csv missing.csv --output kept.html --force", "missing.csv"),
        ("run.csv --demo leak", "not both"),
        ("", "Give a file"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_no_file(arguments, message, capsys):
    Path("kept.html").write_text("kept")
    Path("link.html").symlink_to(log())
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    assert main(["report", *arguments.split()]) == 2 and message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


def test_a_full_disk_leaves_the_old_page(monkeypatch, capsys):
    def fill(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    old = written(log())
    monkeypatch.setattr(Path, "write_bytes", fill)
    assert main(["report", "run.csv", "--output", "page.html", "--force"]) == 2
    assert "No space left" in capsys.readouterr().err
    assert Path("page.html").read_text(encoding="utf-8") == old and not list(Path().glob(".*"))


def test_a_file_that_appears_during_the_reading_is_kept(monkeypatch):
    opened = report.recording_of
    monkeypatch.setattr(
        report, "recording_of", lambda *given, **_: Path("run.html").write_text("kept") and opened(*given)
    )
    assert main(["report", log()]) == 2 and Path("run.html").read_text() == "kept"


@pytest.mark.parametrize("output", ["page.html", "page.md"])
def test_hostile_text_changes_nothing_but_the_text(output):
    def page_with(text):
        name = hostile_snapshot(text, text.replace("/", "").upper())
        page = written(name, log(seconds=[0]), "--full-commands", output=output)
        return Parsed(MARKDOWN.render(page) if output.endswith(".md") else page)

    def shape(page):
        return [(tag, attributes) for tag, attributes in page.tags if tag != "code"]

    plain = page_with("harmless")
    assert "pid 4200 of harmless: harmless" in plain.text
    for text in HOSTILE:
        page = page_with(text)
        assert shape(page) == shape(plain)
        # Events and advice have only a command's summary, and the rest of the page has it masked.
        shown = (printable(text).split(" me@")[0], mask_command(words_of(text)).split(" me@")[0])
        in_summaries = len(re.findall("(?:Started|of harmless): harmless", plain.text))
        assert sum(map(page.text.count, set(shown))) >= plain.text.count("harmless") - in_summaries
        assert not re.search("[\u202e\u2066\x1b]", page.text)


@settings(max_examples=150, deadline=None)
@given(st.lists(st.sampled_from([*"\\`*_[]()<>&|~#!-+=:/.@ \n1aé", "http://", "www.", "a.com", "&amp;"])).map("".join))
def test_any_text_reads_back_from_markdown_as_it_was(text):
    escaped = _as_markdown(text)
    for template in ("- {}\n", "## {}\n", "| {} |\n|---|\n"):
        tokens = MARKDOWN.parse(template.format(escaped))
        parts = [child for token in tokens for child in token.children or ()]
        assert {part.type for part in parts} <= {"text", "code_inline"}
        assert "".join(part.content for part in parts) == printable(text).strip()
    (fence,) = MARKDOWN.parse(_fenced([text, "```"]))
    assert fence.content == f"{printable(text)}\n```\n"
