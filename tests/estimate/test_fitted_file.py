"""The benchmark that writes the speed estimator's fitted parameters."""

from pathlib import Path

from benchmarks.accuracy.__main__ import HEADER, source
from gputop.estimate.speed import fitted


def test_writing_the_shipped_fit_gives_the_shipped_file():
    assert f"{HEADER}{source(fitted.FITTED, 'FITTED = ')}\n" == Path(fitted.__file__).read_text()
