"""The kinds of evidence that a sample carries besides readings of GPUs and processes.

To add one:

1. In samples/, add its record with a `belongs_to` method, and a last field of `Sample` that holds a tuple of them.
2. Add a file here with its `EvidenceKind`, and append that to `EVIDENCE_KINDS`.
3. Run `python -m scripts.make_schemas`.

Snapshots, SSH, replay, `--anonymize`, narrowing to a GPU or a job, and the session then carry it.
"""

from gputop.advisor.evidence.probes import PROBES
from gputop.advisor.evidence.progress import PROGRESS
from gputop.advisor.evidence.servers import SERVERS
from gputop.advisor.evidence.settings import SETTINGS
from gputop.advisor.evidence.stacks import STACKS

EVIDENCE_KINDS = (PROBES, SERVERS, SETTINGS, PROGRESS, STACKS)  # in the order of their fields in `Sample`
