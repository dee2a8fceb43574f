import pytest

from gputop.render.table import Column, fit_columns, heading_line, row_line, sort_rows, sort_targets, text_table

ROWS = [("alice", 12), ("bob", None), ("a very long name", 1234567)]
USER = Column("User", lambda row: [(row[0], "")], width=6, align_left=True, gap=0)
HOURS = Column("Hours", lambda row: [(str(row[1]), "")], width=5, priority=1, sort_value=lambda row: row[1])
NOTE = Column("Note", lambda _: [("none", "")], width=4, priority=2, align_left=True)


def text(line):
    return "".join(part for part, _ in line)


@pytest.mark.parametrize(
    ("width", "names"), [(19, ["User", "Hours", "Note"]), (18, ["User", "Hours"]), (12, ["User"]), (1, ["User"])]
)
def test_a_narrow_table_drops_the_highest_priority_first_and_never_priority_0(width, names):
    assert [column.name for column in fit_columns([USER, HOURS, NOTE], width)] == names


def test_text_is_cut_to_its_column_but_a_number_is_not():
    assert text(row_line([USER, HOURS], ROWS[0])) == "alice      12"
    assert text(row_line([USER, HOURS], ROWS[2])) == "a ver…  1234567"


def test_the_sort_arrow_moves_no_other_heading():
    columns = [USER, HOURS, NOTE]
    assert text(heading_line(columns)) == "User    Hours  Note"
    assert text(heading_line(columns, "Hours")) == "User    Hours▽ Note"
    assert text(heading_line(columns, "Hours", reverse=True)) == "User    Hours△ Note"


def test_only_a_sortable_heading_answers_the_mouse():
    (target,) = sort_targets([USER, HOURS, NOTE], left_margin=1)
    assert (target.x, target.action, target.argument) == (9, "sort_by", "Hours")


def test_unknown_values_sort_last_in_both_directions():
    assert [hours for _, hours in sort_rows(ROWS, HOURS)] == [1234567, 12, None]
    assert [hours for _, hours in sort_rows(ROWS, HOURS, reverse=True)] == [12, 1234567, None]


def test_a_table_of_strings_aligns_wide_characters_and_drops_only_the_columns_that_it_may():
    headings, rows = ["Job", "Phase", "GB"], [["訓練", "steady", "8"], ["eval", "idle", "120"]]
    assert [text(line) for line in text_table(headings, rows, left=2)] == [
        "Job   Phase    GB",
        "訓練  steady    8",
        "eval  idle    120",
    ]
    assert text(text_table(headings, rows, width=5, priorities={1: 1})[0]) == "Job    GB"
