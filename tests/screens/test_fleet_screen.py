"""The fleet's screen, text and report, on a small simulated fleet."""

import asyncio
import contextlib
import json
import math
from functools import cache
from pathlib import Path

import jsonschema
import pytest

from gputop.advisor.fleet.fleet import Fleet
from gputop.cli.arguments import parse_arguments
from gputop.cli.main import main
from gputop.collectors.files import open_recording
from gputop.collectors.fleet_source import connecting, silent_sample
from gputop.collectors.jobs import control
from gputop.config import Config
from gputop.errors import GputopError
from gputop.recording.playback.cursor import Checkpoint, Cursor
from gputop.recording.snapshot.export import Export
from gputop.render.fleet.figures import FleetTick
from gputop.render.fleet.names import host_list, short_names
from gputop.render.fleet.view import FleetView
from gputop.render.json_report.fleet import fleet_report
from gputop.render.lines import width_of
from gputop.render.palette import Appearance
from gputop.render.view import View
from gputop.samples import Origin
from gputop.scope import Scope
from gputop.screens.app import Monitor
from scripts.simulate import H100, START_S, simulate
from scripts.simulate_fleet import NOTEBOOK, TRAINING, on_host, paced_by, silenced, together
from tests.screens.drawing import FLEET_PAGE_NAMES, draw_fleet
from tests.support import ROOT, catalog

ORIGIN, PAIR = Origin(simulated=True, fleet=True), TRAINING._replace(gpus=(0, 1))


@cache
def samples():
    def host(name, *works, group=None):
        return on_host(name, simulate(H100, 2, works, 100, 4, seed=ord(name[-1])), group)

    job = (paced_by(host(name, PAIR, group="g"), hot, 20) for name, hot in (("n1", []), ("n2", [1])))
    return list(together([*job, host("n3", NOTEBOOK), silenced(host("n4"), lambda t: t > 58, "No route to it.")]))


def fleet_of(each):
    fleet = Fleet(ORIGIN, Config(), catalog())
    for sample in each:
        fleet.add(sample)
    return fleet


@pytest.fixture
def file():
    export = Export(path := Path("fleet.jsonl.gz"), ORIGIN)
    for sample in samples():
        export.add(sample)
    export.close()
    return str(path)


def text_of(block, look=Appearance()):  # noqa: B008
    return "\n".join(look.text("".join(text for text, _ in line)) for line in block.lines)


class StillFeed:
    """As a live one, which is what may signal."""

    def __init__(self, fleet):
        self.session, self.notes = fleet, []

    async def play(self, changed):
        changed()
        await asyncio.Event().wait()


@contextlib.asynccontextmanager
async def monitor(fleet):
    async with Monitor(StillFeed(fleet), View(), Appearance()).run_test(size=(80, 24)) as pilot:
        yield pilot


async def press(pilot, *keys):
    await pilot.press(*keys)
    return text_of(pilot.app.page.frame)


def test_hosts_open_and_close_and_their_processes_cannot_be_touched(monkeypatch):
    for name in ("send_signal", "read_environment"):
        monkeypatch.setattr(control, name, lambda *_: pytest.fail("A remote pid was used here."))

    async def use():
        async with monitor(fleet_of(samples())) as pilot:
            assert "n4 has been lost for 44 s: No route to it." in (await press(pilot, "home")).splitlines()[2]
            assert "Lost for 44 s. No route to it." in await press(pilot, "enter")
            assert "gputop  n2  2 × H100" in await press(pilot, "escape", "slash", "h", "o", "t", "enter", "enter")
            assert "for this machine only" in await press(pilot, "end", "K")
            assert "for this machine only" in await press(pilot, "y", "e")
            assert "filter: hot" in await press(pilot, "escape", "escape")
            assert "~Waste 0" in await press(pilot, "escape", "m")
            assert "pretrain.py" in (await press(pilot, "tab", "home", "enter")).splitlines()[1]
            assert "by waste now" in await press(pilot, "escape")
            await press(pilot, "escape")
            x, y, *_ = next(target for target in pilot.app.page.frame.targets if target.argument == "n3")
            for _ in range(2):
                await pilot.click(offset=(x, y))
            assert "gputop  n3" in await press(pilot, "home")
            await press(pilot, "escape")
            pilot.app.state.feed.session.add(connecting("late", START_S + 100, "ssh"))  # between two ticks
            assert "late connecting" in await press(pilot, "m")
        async with monitor(fleet_of(s for s in samples() if s.host.name == "n1")) as pilot:
            assert "gputop  n1  2 × H100" in await press(pilot, "escape")
            assert "for this machine only" in await press(pilot, "end", "T")

    asyncio.run(use())


def test_every_gpu_of_128_hosts_is_seen_at_once_even_in_ascii():
    (sample,) = simulate(H100, 8, [TRAINING], 0)
    hosts = [next(on_host(f"node{n}", [sample])) for n in range(127)]
    fleet = fleet_of([*hosts, connecting("late", START_S, "ssh")])
    shown = text_of(draw_fleet(fleet, 160, 48), Appearance(ascii=True))
    assert all(f"node{n:<3} ########" in shown for n in range(127))
    assert "late    connecting" in shown


@pytest.mark.parametrize("page", FLEET_PAGE_NAMES)
def test_every_page_fits_any_terminal(page):
    fleet = fleet_of(samples()[:70])
    for width, height in ((80, 24), (160, 48), (40, 10), (10, 3), (1, 1), (250, 8)):
        block = draw_fleet(fleet, width, height, page)
        assert len(block) == height
        assert width < 40 or max(map(width_of, block.lines)) <= width


def test_the_selected_row_keeps_its_place_and_none_moves_while_the_user_chooses():
    view = FleetView(orders={"hosts": list("abcd")}, selected={"hosts": "b"}, is_order_frozen=True)
    assert view.stable_order("hosts", list("edcba")) == list("abcde")
    view.is_order_frozen = False
    assert view.stable_order("hosts", list("edcba")) == list("ebdca")


@pytest.mark.parametrize(
    ("names", "short"),
    [
        ("gpu1.lab.example.org ml@gpu2.lab.example:22 127.0.0.1", "gpu1 ml@gpu2:22 127.0.0.1"),
        ("ubuntu@10.20.30.41 ubuntu@10.20.30.42", "…20.30.41 …20.30.42"),
        ("gpu.east.example gpu.west.example", "gpu.east… gpu.west…"),
    ],
)
def test_shortened_names_stay_apart_and_an_address_has_no_domain(names, short):
    assert list(short_names(names.split(), 10 if "127" in names else 9).values()) == short.split()


@pytest.mark.parametrize(("on_n2", "heading"), [({0}, "Host 0 1 Waste/h"), ({1}, "Host GPUs Waste/h")])
def test_columns_are_numbered_only_if_they_hold_the_same_gpu_on_every_host(on_n2, heading):
    first = [each.on_gpus(frozenset(on_n2)) if each.host.name == "n2" else each for each in samples()[:4]]
    assert heading in " ".join(text_of(draw_fleet(fleet_of(first), 80, 24)).split())


def test_a_narrow_screen_keeps_the_cause_of_a_silence():
    reason = "ssh: connect to host gpu4.lab.example.org port 22: Connection refused."
    lost = silent_sample(connecting("gpu4", START_S, "ssh"), START_S + 1, "lost", reason)
    fleet = fleet_of([*samples()[:4], lost])
    narrow, wide = (text_of(draw_fleet(fleet, width, 24)) for width in (80, 160))
    assert all(told in narrow for told in ("cannot be read: Connection refused.", "lost 0s: Connection refused."))
    assert f"gpu4 cannot be read: {reason}" in wide


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ssh a,b --host a", "--host is for a recording"),
        ("--token-file t", "--token-file goes with --prometheus."),
        ("--prometheus x --remote-command y", "--remote-command goes with --ssh or --hosts or --slurm-job."),
        ("--ssh a --slurm-via srun", "--slurm-via goes with --slurm-job."),
    ],
)
def test_a_flag_of_another_source_is_refused_and_not_ignored(flags, message):
    with pytest.raises(GputopError, match=message):
        parse_arguments(flags.split())


def test_hosts_are_listed_as_slurm_lists_them():
    assert host_list(["g10", "g08", "g09", "g01", "login", "10.0.0.2"]) == "10.0.0.2,g[01,08-10],login"


def test_a_replay_that_went_back_to_a_copy_equals_the_live_run_however_often_that_was_drawn(file):
    live = fleet_of([])
    for count, sample in enumerate(samples()):
        live.add(sample)
        if count % 9 == 0:
            FleetTick.of(live)
    first = Cursor(open_recording(Path(file)), Checkpoint(fleet_of([]), Scope()))
    first.advance(samples()[41].time_s, math.inf)
    second = Cursor(open_recording(Path(file)), first.checkpoint())
    second.advance(math.inf, math.inf)
    assert fleet_report(second.session) == fleet_report(live)


def test_advise_ranks_jobs_then_faults_then_users_and_a_check_does_not_pass_a_silent_host(file, capsys):
    assert main(["advise", file, "--fail-on", "critical"]) == 3
    out, err = capsys.readouterr()
    places = [out.index(text) for text in ("llm on n[1-2]", "GPU 1 of n2 holds 3", "intern on n3", "Faults", "Users")]
    assert places == sorted(places)
    assert "n4 has been lost" in err
    assert main(["advise", file, "--json", "--price", "36"]) == 0
    report = json.loads(capsys.readouterr().out)
    jsonschema.validate(report, json.loads((ROOT / "gputop/schemas/report.schema.json").read_text()))
    slowed, idle = report["waste"]["jobs"]
    assert ([part["host"] for part in slowed["parts"]], slowed["finding"]["rule"]) == (["n1", "n2"], "straggler")
    assert (idle["wasted_usd"], idle["wasted_usd_per_hour"]) == pytest.approx((1, 36), abs=0.01)
