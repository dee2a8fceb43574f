from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputop.errors import GputopError
from gputop.when import Clock, parse_when


def at(text):
    return datetime.fromisoformat(text).timestamp()


SUMMER_S = at("2026-03-29T01:00+00:00")  # when Berlin went from +01:00 to +02:00
BERLIN = Clock(lambda: at("2026-03-29T12:00+02:00"), lambda time_s: 7200 if time_s >= SUMMER_S else 3600)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3h", "2026-03-29T09:00+02:00"),
        ("90m", "2026-03-29T10:30+02:00"),
        ("1h30m", "2026-03-29T10:30+02:00"),
        ("1.5 hours ago", "2026-03-29T10:30+02:00"),
        ("2d", "2026-03-27T12:00+02:00"),
        ("now", "2026-03-29T12:00+02:00"),
        ("03:00", "2026-03-29T03:00+02:00"),
        ("3 a.m.", "2026-03-29T03:00+02:00"),
        ("01:30", "2026-03-29T01:30+01:00"),
        ("12am", "2026-03-29T00:00+01:00"),
        ("23:15:30", "2026-03-28T23:15:30+01:00"),
        ("Yesterday  03:00", "2026-03-28T03:00+01:00"),
        ("today", "2026-03-29T00:00+01:00"),
        ("2026-01-31", "2026-01-31T00:00+01:00"),
        ("2026/01/31 03:00:00.500", "2026-01-31T03:00:00.500+01:00"),
        ("2026-01-31T03:00:00Z", "2026-01-31T03:00+00:00"),
        ("2026-01-31T03:00-05:30", "2026-01-31T03:00-05:30"),
    ],
)
def test_a_time_is_read_in_the_clock_that_held_then(text, expected):
    assert parse_when(text, "--since").unix_time_s(BERLIN) == at(expected)


def test_a_time_of_day_that_ends_a_period_is_the_first_after_its_start():
    since_s = at("2026-03-20T23:00+01:00")
    assert parse_when("04:00", "--until").unix_time_s(BERLIN, since_s) == at("2026-03-21T04:00+01:00")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("3", "needs a unit"),
        ("25:00", "hour"),
        ("13pm", "1..12"),
        ("2026-02-30", "day"),
        ("", "3h"),
        ("01/02/26", "3h"),
    ],
)
def test_what_is_no_time_is_refused_with_the_cause(text, cause):
    with pytest.raises(GputopError, match=f"--since .* is not a time.*{cause}"):
        parse_when(text, "--since")


@settings(max_examples=100, deadline=None)
@given(st.lists(st.sampled_from([*"0139:-+/ .hmdtz", "2026", "0001-01-01", "9999", "pm", "today", "٣"])).map("".join))
def test_any_text_is_a_time_or_a_clear_error(text):
    try:
        assert abs(parse_when(text, "--at").unix_time_s(BERLIN)) < 1e16
    except GputopError as error:
        assert "--at" in str(error)
