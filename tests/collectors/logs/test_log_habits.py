"""Dates, numbers and columns as shells, scripts and spreadsheets leave them."""

from datetime import datetime, timedelta, timezone

import pytest

from gputop.errors import GputopError
from tests.collectors.logs.reading import opened, read
from tests.support import MIB

NAMED = {"gpu_name": "Tesla T4"}


def utc_s(*parts):
    return datetime(*parts, tzinfo=timezone.utc).timestamp()


def times(*stamps, **hints):
    samples, notes = read(
        "timestamp;utilization.gpu\n" + "".join(f"{stamp};50\n" for stamp in stamps), **NAMED, **hints
    )
    return [sample.time_s for sample in samples], " ".join(notes)


@pytest.mark.parametrize(
    "stamp",
    [
        "2026-03-14T15:04:05Z",
        "2026-03-14T17:04:05.000+02:00",
        "14.03.2026 15:04:05,0",
        "14/03/2026 15:04:05",
        "3/14/2026 3:04:05 PM",
        "Sat Mar 14 15:04:05 CET 2026",
        "Sat 14 Mar 2026 03:04:05 PM UTC",
        "March 14th, 2026 at 3:04:05 p.m.",
        "14-Mar-26 15:04:05",
        "20260314_150405",
        "2026-03-14_15-04-05",
        "2026年03月14日 15:04:05",
        "1773500645",
        "1773500645000",
    ],
)
def test_a_time_in_any_spelling(stamp):
    assert times(stamp) == ([utc_s(2026, 3, 14, 15, 4, 5)], "")


def test_the_order_of_day_and_month_is_settled_by_the_file_or_else_said():
    assert times("01/02/2026 23:59:59", "02/02/2026 00:00:00") == ([utc_s(2026, 2, 2) - 1, utc_s(2026, 2, 2)], "")
    assert times("01/02/2026 23:59:59", "01/03/2026 00:00:00") == ([utc_s(2026, 1, 3) - 1, utc_s(2026, 1, 3)], "")
    assert "whether 01/02/2026 is month/day/year or day/month/year" in times("01/02/2026 10:00:01")[1]


@pytest.mark.parametrize(
    ("spell", "said"),
    [
        (lambda when: f"{when:%m/%d/%Y %H:%M}", "change only every 60 s"),
        (lambda when: f"{when:%M:%S}.0", "only minutes and seconds"),
        (lambda when: f"{when:%H:%M:%S}", "no date"),
        (lambda when: f"{(when - datetime(1899, 12, 30)) / timedelta(days=1):.9f}", "count of days"),
    ],
)
def test_a_clock_that_a_spreadsheet_has_damaged_keeps_its_pace_and_says_so(spell, said):
    found, notes = times(*(spell(datetime(2026, 3, 14, 23, 58, 40) + timedelta(seconds=5 * n)) for n in range(45)))
    assert [time_s - found[0] for time_s in found] == pytest.approx([5 * n for n in range(45)], abs=0.002)
    assert said in notes


def test_a_clock_that_runs_backwards_is_mended_once_and_refused_as_a_habit():
    found, notes = times(100, 101, 50, 51)
    assert found == [100, 101, 102, 103] and "backwards 1 time" in notes
    with pytest.raises(GputopError, match="oldest first"):
        times(*range(20, 0, -1))


def test_the_shell_s_dates_are_the_clock_and_its_loop_shows_the_gpus():
    loop = "".join(f"Sat Mar 14 10:00:{5 * n:02} UTC 2026\nutilization.gpu [%]\n90 %\n10 %\n" for n in range(4))
    recording = opened(loop)
    samples = list(recording.samples())
    assert [sample.time_s - utc_s(2026, 3, 14, 10) for sample in samples] == [0, 5, 10, 15]
    assert [gpu.reading.util_pct for gpu in samples[3].gpus] == [90, 10] and not recording.origin.clock_assumed
    assert opened("Sat Mar 14 10:00:00 UTC 2026\nutilization.gpu [%]\n" + "90 %\n" * 9).origin.clock_assumed


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("utilization.gpu;memory.used;power.draw\n45;12.288;60,5\n", ""),
        ('power.draw,memory.used,utilization.gpu\n60.5,"12,288",45%\n', ""),
        ("sep=;\nUtilization GPU (%);Memory Used (GiB);power_draw_mw;Notes\n45;12;60 500;ok\n", ""),
        ("utilization.gpu [%], memory.used [MiB], power.draw [W]\n45 %, 12288 MiB, 60,50 W\n", ""),
        ('"utilization.gpu, memory.used, power.draw";;\n"45, 12288, 60.5";;\n', ""),
        ("| utilization.gpu | memory.used | power.draw |\n|---|---|---|\n| 45 | 12288 | 60.5 |\n", ""),
        ("utilization.gpu,memory.used,power.draw\n0.45,12288,60.5\n", "0.45 is 45%"),
        ("utilization.gpu;memory.used;power.draw\n45;12.288;60.5\n", "read as 12288"),
    ],
)
def test_numbers_are_read_by_the_file_s_own_evidence(text, said):
    samples, notes = read(text, **NAMED)
    reading = samples[0].gpus[0].reading
    assert (reading.util_pct, reading.memory_used_bytes, reading.power_w) == (45, 12288 * MIB, 60.5)
    assert [said in note for note in notes] == [True] * bool(said)


def test_small_percentages_are_not_fractions_if_a_larger_one_comes_much_later():
    samples, _ = read("utilization.gpu\n" + "0.5\n" * 20_000 + "70\n")
    assert samples[0].gpus[0].reading.util_pct == 0.5


def test_a_value_out_of_range_is_unknown_and_said():
    samples, notes = read("memory.used,utilization.gpu\n8589934592,50\n", **NAMED)
    assert samples[0].gpus[0].reading.memory_used_bytes is None and "'8589934592' are out of range" in notes[0]


def test_each_header_holds_for_the_rows_below_it():
    samples, _ = read("utilization.gpu,temperature.gpu\n90,40\ntemperature.gpu,utilization.gpu\n41,91\n")
    assert [sample.gpus[0].reading.util_pct for sample in samples] == [90, 91]


def test_a_lost_row_does_not_mix_up_gpus_that_have_no_index():
    rows = [f"{100 + second}.00{gpu},{10 * gpu}\n" for second in range(40) for gpu in range(3)]
    samples, _ = read("timestamp,utilization.gpu\n" + "".join(rows[:5] + rows[6:]))
    assert {(gpu.device.index, gpu.reading.util_pct) for s in samples for gpu in s.gpus} == {(0, 0), (1, 10), (2, 20)}


@pytest.mark.parametrize(("memory", "gpus"), [(lambda n: 1000 + n, 1), (lambda n: 1000 * (1 + n % 3) + n, 3)])
def test_with_only_minutes_left_gpus_are_told_apart_by_memory_that_takes_turns(memory, gpus):
    samples, _ = read(
        "timestamp,memory.used\n" + "".join(f"3/14/2026 10:{n // 12:02},{memory(n)}\n" for n in range(60))
    )
    assert {len(sample.gpus) for sample in samples} == {gpus}


def test_hosts_and_cards_are_not_merged_in_silence():
    samples, _ = read("hostname,index,utilization.gpu\na,0,90\nb,0,10\na,0,90\n")
    assert [(sample.host.name, sample.gpus[0].reading.util_pct) for sample in samples] == [
        ("a", 90),
        ("b", 10),
        ("a", 90),
    ]
    with pytest.raises(GputopError, match="take turns"):
        read("index,uuid,utilization.gpu\n" + "0,GPU-a,90\n0,GPU-b,10\n" * 10)
    torn_names = "index,name,utilization.gpu\n" + ("0,Tesla T4,90\n" * 50 + "0,Tesla TT4,90\n") * 10
    assert len(read(torn_names)[0]) == 510
    assert "more than one card" in read("index,uuid,utilization.gpu\n0,GPU-a,90\n0,GPU-b,10\n")[1][-1]


@pytest.mark.parametrize(
    ("text", "first_row", "columns"),
    [
        ("0,90,9000\n1,3,500\n", "[1] 0, [2] 90, [3] 9000", "index,utilization.gpu,memory.used"),
        ("1700000000,90, 60.25\n1700000002,7, 61.50\n", "[1] 1700000000, [2] 90, [3] 60.25", "_,utilization.gpu,_"),
        ("Tesla T4, 90 %, 60,50 W\n", "[1] Tesla T4, [2] 90 %, [3] 60,50 W", "name,utilization.gpu,power.draw"),
        (
            "ts;GPU busy;vram_gb\n10;90;7,5\n",
            "[1] ts = 10, [2] GPU busy = 90, [3] vram_gb = 7,5",
            "_,utilization.gpu,_",
        ),
        (
            "memory_used_mb,memory_percent,gpu_util\n8000,33.3,90\n",
            "[1] memory_used_mb = 8000, [2] memory_percent = 33.3, [3] gpu_util = 90",
            "memory.used,_,utilization.gpu",
        ),
    ],
)
def test_a_table_with_unknown_columns_is_refused_with_its_first_row_and_no_guess(text, first_row, columns):
    with pytest.raises(GputopError) as refusal:
        opened(text)
    assert f"Its first row is {first_row}. " in str(refusal.value) and "--columns NAME," in str(refusal.value)
    samples, notes = read(text, columns=columns.split(","))
    assert samples[0].gpus[0].reading.util_pct == 90 and not any("Skipped" in note for note in notes)


@pytest.mark.parametrize(
    "line",
    [
        "[12:00:01] GPU0 load=55% vram=3100MB",
        "2025-02-03 12:00:01,250 - INFO - util: 55, power: 120",
        "17, util: 55, mem: 3100",
        '{"load": 55, "watts": 120}',
    ],
)
def test_labelled_lines_are_told_what_a_log_needs_and_not_to_name_columns(line):
    with pytest.raises(GputopError, match="one plain number in each column") as refusal:
        opened(f"{line}\n" * 5)
    assert "--columns" not in str(refusal.value)


def test_too_few_names_for_the_columns_are_counted():
    with pytest.raises(GputopError, match="names 2 columns, and log has 3"):
        opened("10,90,9000\n11,80,9000\n", columns=["timestamp", "utilization.gpu"])


def test_labels_that_later_rows_gain_are_left_out():
    text = "2026/03/14 10:00:00, 90\nrun2,bert,2026/03/14 10:00:01, 80\n"
    samples, notes = read(text, columns=["timestamp", "utilization.gpu"])
    assert [sample.gpus[0].reading.util_pct for sample in samples] == [90, 80] and "more words" in notes[-1]


HEADER = "timestamp, index, name, utilization.gpu [%], memory.used [MiB]\n"


def row(second, index=0, util=50):
    return f"2026/03/14 15:04:{second:02}.000, {index}, Tesla T4, {util} %, 900 MiB\n"


def utils(samples):
    return [gpu.reading.util_pct for sample in samples for gpu in sample.gpus]


@pytest.mark.parametrize("more", ["", ", fan.speed [%]"])
def test_a_log_that_was_killed_in_a_row_and_appended_to_goes_on(more):
    again = HEADER.replace("\n", more + "\n") + row(9, util=70).replace("\n", ", 30 %\n" if more else "\n")
    for kept in range(27 if more else 1, len(row(2))):
        samples, _ = read(HEADER + row(1) + row(2)[:kept] + again)
        assert (utils(samples), samples[-1].time_s) == ([50, 70], utc_s(2026, 3, 14, 15, 4, 9))


def test_a_csv_that_went_through_ts_has_its_clock():
    lines = ["index, utilization.gpu [%]", "0, 10 %", "0, 20 %"]
    samples, notes = read("".join(f"Mar 14 15:04:{5 * n:02} {line}\n" for n, line in enumerate(lines)), **NAMED)
    assert (utils(samples), samples[1].time_s - samples[0].time_s) == ([10, 20], 5)
    assert "no year" in notes[0]


@pytest.mark.parametrize("label", ["node{}: ", "{}: ", "gpu-{}  | "])
def test_a_label_before_each_line_is_its_host(label):
    lines = [(1, HEADER), (2, HEADER), (1, row(1)), (2, row(1, util=0)), (1, row(2))]
    samples, _ = read("".join(label.format(node) + line for node, line in lines))
    assert utils(samples) == [50, 0, 50] and [sample.host.name[-1] for sample in samples] == ["1", "2", "1"]


def test_rows_sorted_by_gpu_are_refused():
    with pytest.raises(GputopError, match="in order of GPU"):
        read(HEADER + "".join(row(second, index) for index in (0, 1) for second in range(30)))


def test_row_numbers_are_not_gpus():
    samples, notes = read(HEADER + "".join(row(second, second) for second in range(30)))
    assert [len(sample.gpus) for sample in samples] == [1] * 30 and "count rows" in notes[0]


def test_rows_that_may_be_of_several_gpus_get_a_note():
    assert "2 rows a second" in times(*(100 + n // 2 for n in range(20)))[1]


def test_the_errors_of_a_spreadsheet_cost_only_their_cells():
    samples, _ = read("utilization.gpu;power.draw\n10;#VALUE!\n20;#NV\n30;#DIV/0!\n40;90\n")
    assert utils(samples) == [10, 20, 30, 40]


@pytest.mark.parametrize(
    ("last", "readings"), [("360,4000,242", 4), (",4000,", 4), ("90,4000,61", 5), ("90,4100,", 5), ("0,0,", 5)]
)
def test_a_last_row_of_sums_is_no_reading(last, readings):
    rows = "utilization.gpu,memory.used,power.draw\n" + "90,1000,60.5\n" * 4
    samples, notes = read(f"{rows}{last}\n", **NAMED)
    assert len(samples) == readings
    assert any("of totals" in note for note in notes) == (readings == 4)
