from typing import NamedTuple, get_args, get_type_hints

import pytest

from gputop.advisor.evidence import EVIDENCE_KINDS
from gputop.advisor.evidence.probes import PROBES
from gputop.samples import EVIDENCE_FIELDS, Probe, ProbeCounts, ProbeFacts, Sample


class Setting(NamedTuple):
    job: str
    batch_size: int | None = None


def test_every_field_of_evidence_in_a_sample_has_its_kind_in_the_same_order():
    assert tuple(kind.field for kind in EVIDENCE_KINDS) == EVIDENCE_FIELDS


@pytest.mark.parametrize("kind", EVIDENCE_KINDS, ids=lambda kind: kind.field)
def test_a_kind_is_completely_declared(kind):
    assert get_args(get_type_hints(Sample)[kind.field])[0] is kind.record_type
    assert callable(kind.record_type.belongs_to)
    assert set(kind.snapshot_parts.values()) <= kind.public_fields.keys()
    for record_type, names in kind.public_fields.items():
        assert set(names.split()) <= set(record_type._fields)


def test_a_record_can_be_stored_in_parts_or_whole():
    probe = Probe(ProbeFacts(7), ProbeCounts(steps=3))
    assert PROBES.split((probe,)) == [(probe.facts,), (probe.counts,)]
    assert PROBES.join([[probe.facts], [probe.counts]]) == (probe,)
    whole = PROBES._replace(record_type=Setting, snapshot_parts={"settings": Setting})
    settings = (Setting("a", 8), Setting("b"))
    assert whole.split(settings) == [settings] and whole.join([list(settings)]) == settings


def test_parts_that_do_not_fit_together_are_refused():
    with pytest.raises(ValueError, match="differ in their number of probes"):
        PROBES.join([[ProbeFacts(7)], []])
    with pytest.raises(ValueError, match="over 1 probes"):
        PROBES._replace(max_records=1).join([[ProbeFacts(7)] * 2, [ProbeCounts()] * 2])
