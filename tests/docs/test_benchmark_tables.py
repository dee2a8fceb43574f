"""`python -m benchmarks --write` copies the tables that a benchmark prints into the pages."""

import subprocess

import pytest

from benchmarks import __main__ as runner
from benchmarks.tables import TableNotPrinted, print_header, print_row, update_page

HEADER = "| Job | Seconds |\n|---|--:|\n"
OUTPUT = f"A note.\n\n| Other | Table |\n|---|---|\n| a | 9 |\n\n{HEADER}| a | 3 |\n| b | 4 |\n| c | 5 |\n\nDone.\n"


def page_with(rows, marker="ticks"):
    return f"# Title\n\n<!-- benchmark: {marker} -->\n{HEADER}{rows}\nText.\n\n{HEADER}| unmarked | 1 |\n"


def test_a_marked_table_is_replaced_by_the_printed_table_with_its_header():
    assert update_page(page_with("| a | 1 |\n"), "ticks", OUTPUT) == page_with("| a | 3 |\n| b | 4 |\n| c | 5 |\n")


def test_another_benchmarks_table_is_left_alone():
    assert update_page(page_with("| a | 1 |\n"), "week", OUTPUT) == page_with("| a | 1 |\n")


def test_a_page_can_choose_rows_and_their_order_from_several_printed_tables():
    page = page_with("| d | 1 |\n| a | 1 |\n", "ticks, these rows")
    updated = update_page(page, "ticks", f"{OUTPUT}\n{HEADER}| d | 6 |\n")
    assert updated == page_with("| d | 6 |\n| a | 3 |\n", "ticks, these rows")


@pytest.mark.parametrize(
    ("marker", "output"),
    [
        ("ticks", "It failed at once.\n"),
        ("ticks", f"{HEADER}| a | 3 |\n"),
        ("ticks, these rows", f"{HEADER}| a | 3 |\n| c | 5 |\n"),
        ("ticks, these rows", f"{HEADER}| a | 3 |\n| b | 4 |\n| b | 5 |\n"),
    ],
)
def test_a_missing_table_or_a_missing_or_ambiguous_row_is_an_error(marker, output):
    with pytest.raises(TableNotPrinted):
        update_page(page_with("| a | 1 |\n| b | 2 |\n", marker), "ticks", output)


def test_a_table_from_the_printing_functions_can_be_written(capsys):
    print_header("Job", "Seconds")
    print_row("a", 3)
    assert update_page(page_with("| a | 1 |\n"), "ticks", capsys.readouterr().out) == page_with("| a | 3 |\n")


@pytest.mark.parametrize(
    ("flags", "benchmark_status", "output", "status", "seconds"),
    [
        pytest.param([], 0, f"{HEADER}| a | 3 |\n", 0, 1, id="without --write"),
        pytest.param(["--write"], 0, f"{HEADER}| a | 3 |\n", 0, 3, id="written"),
        pytest.param(["--write"], 1, f"{HEADER}| a | 3 |\n", 1, 3, id="written despite a missed target"),
        pytest.param(["--write"], 0, HEADER, 1, 1, id="no rows were printed"),
    ],
)
def test_the_command_writes_complete_tables_when_asked(
    tmp_path, monkeypatch, flags, benchmark_status, output, status, seconds
):
    page = tmp_path / "cost.md"
    page.write_text(page_with("| a | 1 |\n"))
    monkeypatch.setattr(runner, "PAGES", [page])
    monkeypatch.setattr(
        runner, "run_module", lambda words: subprocess.CompletedProcess(words, benchmark_status, output)
    )
    assert runner.main(["ticks", *flags]) == status
    assert page.read_text() == page_with(f"| a | {seconds} |\n")


def test_tables_are_not_written_from_a_run_with_other_flags():
    with pytest.raises(SystemExit, match="2"):
        runner.main(["rules", "--write", "--rules=--seed 3"])
