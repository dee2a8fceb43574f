"""Whatever the samples, and wherever the damage."""

import contextlib
import gzip
import json
import tempfile
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gputop import samples as records
from gputop.collectors.files import open_recording
from gputop.errors import GputopError
from gputop.recording.snapshot.decoder import limits
from gputop.recording.snapshot.export import Export
from gputop.recording.spool import Spool
from gputop.render.json_report.host import report
from gputop.samples import Gpu, Origin, Sample
from scripts.make_demos import STARVED
from scripts.simulate import H100, simulate
from tests.support import fold

FILE, ORIGIN = Path("session.gz"), Origin(simulated=True)


def examples(count):
    return settings(max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def values(name, hint):
    low, high = limits(name)
    integers = st.integers(int(-(-low // 1)), int(high))
    if get_origin(hint) is Literal:
        return st.sampled_from(get_args(hint))
    if get_origin(hint) is tuple:
        return st.lists(integers, max_size=3).map(tuple)
    text = st.text(max_size=8).filter(str.isprintable) | st.just('{"full":true,"t":9,"crc":1}')
    kinds = {int: integers, float: st.floats(low, high), str: text, bool: st.booleans(), type(None): st.none()}
    return st.one_of([kinds[option] for option in get_args(hint) or (hint,)])


@cache
def record(kind):
    return st.builds(kind, **{name: values(name, hint) for name, hint in get_type_hints(kind).items()})


def few(strategy, **options):
    return st.lists(strategy, max_size=2, **options).map(tuple)


GPU = st.builds(
    Gpu,
    record(records.Device),
    st.none() | record(records.Reading),
    record(records.Health),
    st.sampled_from(get_args(records.Status)),
    few(record(records.MigInstance)),
)
PARTS = {
    "host": record(records.Host),
    "gpus": few(GPU, unique_by=lambda gpu: gpu.device.index),
    "processes": few(record(records.Process).map(lambda p: p._replace(pid=p.pid % 3)), unique_by=lambda p: p.pid),
    "placements": few(record(records.Placement)),
    "load": record(records.HostLoad),
    "events": few(record(records.Event)),
}


@st.composite
def sessions(draw):
    """Each sample changes some parts of the one before."""
    sample, found = Sample(0, records.Host()), []
    steps = draw(st.lists(st.sampled_from([0.1, 1, 3, 59.9, 60, 4000]), min_size=1, max_size=6))
    for time_s in accumulate(steps, initial=draw(st.sampled_from([0, 1_790_000_000.002]))):
        sample = sample._replace(time_s=time_s, **draw(st.fixed_dictionaries({}, optional=PARTS)))
        if [process.pid for process in sample.processes] != [usage.pid for usage in sample.usage]:
            usage = tuple(draw(record(records.Usage))._replace(pid=process.pid) for process in sample.processes)
            sample = sample._replace(usage=usage)
        found.append(sample)
    return found


def write(samples, path=FILE):
    with contextlib.closing(Export(path, ORIGIN, overwrite=True)) as export:
        for sample in samples:
            export.add(sample)
    return path.read_bytes()


@examples(15)
@given(sessions(), st.integers(0, 6))
def test_any_samples_come_back_equal_from_an_export_and_from_the_spool(samples, skipped):
    spool, saved = Spool(ORIGIN, 1e8), Path("saved.gz")
    for sample in samples:
        spool.add(sample)
    saved.unlink(missing_ok=True)
    spool.saver()(saved)
    assert gzip.decompress(write(samples)) == gzip.decompress(saved.read_bytes())
    skipped %= len(samples)
    for recording in map(open_recording, (FILE, saved)):
        assert (list(recording.samples()), recording.notes) == (samples, [])
        assert list(recording.samples(samples[skipped].time_s)) == samples[skipped + 1 :]
        assert recording.end_s() == samples[-1].time_s


@cache
def recorded():
    samples = list(simulate(H100, 1, [STARVED], 150))[::5]
    with tempfile.TemporaryDirectory() as folder:
        return samples, write(samples, Path(folder, "file"))


def read(data, after_s=-1):
    FILE.write_bytes(data)
    with contextlib.suppress(GputopError):
        recording = open_recording(FILE)
        return list(recording.samples(after_s)), recording.notes
    return [], ["refused"]


@examples(50)
@given(st.floats(0, 1, exclude_max=True))
def test_a_file_cut_anywhere_gives_its_first_samples_and_says_so(share):
    samples, data = recorded()
    found, notes = read(data[: int(share * len(data))])
    assert found == samples[: len(found)] and notes


@examples(100)
@given(st.randoms(use_true_random=True), st.integers(1, 255))
def test_a_flipped_byte_never_gives_a_wrong_value(random, bits):
    samples, data = recorded()
    at = random.randrange(len(data))
    data = data[:at] + bytes([data[at] ^ bits]) + data[at + 1 :]
    found, notes = read(data)
    assert found == samples[: len(found)] and (notes or found == samples)  # some bytes of gzip's mean nothing
    later, notes = read(data, samples[15].time_s)
    assert later == samples[16:][: len(later)] and (notes or later == samples[16:])


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@examples(100)
@given(
    st.randoms(use_true_random=True),
    st.sampled_from([None, True, 0, -1, 0.5, 1e308, 10**400, float("nan"), "", "x", [], [[]], [None], {}, {"pid": 1}]),
)
def test_any_value_in_any_place_is_advised_on_or_refused(random, odd):
    lines = [json.loads(line) for line in gzip.decompress(recorded()[1]).splitlines()[:8]]
    holder, key = random.choice(list(places(lines)))
    holder[key] = odd
    FILE.write_text("".join(json.dumps(line) + "\n" for line in lines))
    with contextlib.suppress(GputopError):
        recording = open_recording(FILE)
        found = report(fold(recording.samples(), recording.origin))
        assert json.dumps(found, allow_nan=False) and recording.notes
