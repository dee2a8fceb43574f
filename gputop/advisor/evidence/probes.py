"""Evidence from the probe that runs inside a PyTorch process."""

from typing import TYPE_CHECKING

from gputop.advisor.evidence.kind import EvidenceKind, Redactor
from gputop.advisor.session.steps import StepLog
from gputop.samples import EarlierModel, Probe, ProbeCounts, ProbeFacts, Sample

if TYPE_CHECKING:
    from gputop.advisor.session.state import HostState

_PUBLIC_FIELDS = {
    ProbeFacts: """pid torch device rank world_size workload batch_size batch_shape accumulation_steps workers
        pin_memory persistent_workers precision parameter_dtype autocast tf32 cudnn_benchmark compiled parameters
        trainable_parameters parameter_bytes gradient_bytes optimizer_bytes flops_per_step threads model_number""",
    EarlierModel: """model_number steps timed_steps timed_s data_wait_s forward_s backward_s optimizer_s paused_s
        samples tokens workload device batch_size batch_shape accumulation_steps workers precision autocast parameters
        trainable_parameters flops_per_step""",
    ProbeCounts: """steps timed_steps timed_s data_wait_s epoch_wait_s forward_s backward_s optimizer_s cpu_s data_cpu_s
        samples tokens paused_s allocated_peak_bytes reserved_peak_bytes rss_peak_bytes allocator_retries
        out_of_memory_errors ended mask_tokens padding_tokens excess_padding_tokens""",
}


def _anonymize(probe: Probe, redactor: Redactor) -> Probe:
    """Return a report from gputop's probe inside a job with only the fields that `--anonymize` may keep."""
    earlier_models = tuple(map(redactor.keep_public, probe.facts.earlier_models))
    return Probe(redactor.keep_public(probe.facts, earlier_models=earlier_models), redactor.keep_public(probe.counts))


def _add_to_session(state: "HostState", sample: Sample) -> bool:
    """Add the sample's reports, from gputop's probes inside PyTorch processes, to their jobs.

    Return whether the rules should run at once, because a process ended or ran out of memory.
    """
    if not sample.probes:
        return False
    job_id_by_pid = {process.pid: process.job for process in sample.processes}
    is_urgent = False
    for probe in sample.probes:
        if job := state.jobs.get(job_id_by_pid.get(probe.facts.pid, "")):
            job.steps = job.steps or StepLog()
            is_urgent |= job.steps.add(sample.time_s, probe)
    return is_urgent


PROBES = EvidenceKind(
    field="probes",
    record_type=Probe,
    snapshot_parts={"probe_facts": ProbeFacts, "probe_counts": ProbeCounts},
    public_fields=_PUBLIC_FIELDS,
    anonymize=_anonymize,
    fold=_add_to_session,
)
