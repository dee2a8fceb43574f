"""Written by `python -m benchmarks.fit_margins FOLDER --write`, which says how."""

from gputop.estimate.memory.peak import ErrorFactors

ERRORS = {
    "trace": ErrorFactors(low=0.821, high=1.102, safe=1.209),
    "formula": ErrorFactors(low=0.828, high=1.067, safe=1.185),
}
