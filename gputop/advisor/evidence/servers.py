"""Evidence from the metrics of an inference server, such as vLLM."""

from typing import TYPE_CHECKING

from gputop import commandline
from gputop.advisor.evidence.kind import EvidenceKind, Redactor
from gputop.samples import Sample, Server, ServerCounts, ServerFacts

if TYPE_CHECKING:
    from gputop.advisor.session.state import HostState

MAX_SERVERS = 256  # on one host: a session keeps a history for each
_PUBLIC_FIELDS = {
    ServerFacts: """engine is_local replicas kv_cache_tokens kv_cache_dtype kv_cache_bytes weights_bytes
        memory_share_pct context_tokens first_token_edges_us token_gap_edges_us prompt_edges_tokens""",
    ServerCounts: """read_s asleep kv_cache_pct running waiting preemptions requests prompt_tokens output_tokens
        first_tokens token_gaps prompts""",
}


def _anonymize(server: Server, redactor: Redactor) -> Server:
    """Return the server with aliases for its URL and job. Of the model's name only its size is kept, for the rules."""
    facts = server.facts
    billions = commandline.billions_in_name(facts.model or "")
    public_facts = redactor.keep_public(
        facts,
        url=redactor.alias("server", facts.url),
        job=redactor.alias("job", facts.job) if facts.job else None,
        model=f"anonymous-{billions:g}B" if billions else None,
    )
    return Server(public_facts, redactor.keep_public(server.counts))


def _add_to_session(state: "HostState", sample: Sample) -> bool:
    """Add each inference server's metrics to its history. Return whether one stopped answering or came back."""
    if not (sample.servers or state.servers):
        return False
    from gputop.advisor.serving.log import ServerLog  # most sessions have no server, and need not load this

    earlier_logs, state.servers = state.servers, {}
    is_urgent = False
    for server in sample.servers:
        log = earlier_logs.get(server.facts.url)
        job = state.jobs.get(server.facts.job or "")
        if log is None or (job and log.job_id not in (None, job.id)):  # another job has taken over the URL
            log = ServerLog(server.facts, sample.time_s)
        state.servers[server.facts.url] = log
        is_urgent |= log.add(sample.time_s, server)
    _link_servers(state)
    return is_urgent


def _link_servers(state: "HostState") -> None:
    """Point each job at the server that it runs, and likewise each GPU that such a job has to itself."""
    for job in state.jobs.values():
        job.server = None
    for track in state.tracks:
        track.server = None
    for log in state.servers.values():
        if owner := state.jobs.get(log.facts.job or ""):
            owner.server = log
            if state.has_own_gpus(owner):
                for track in state.tracks_of(owner):
                    track.server = log


SERVERS = EvidenceKind(
    field="servers",
    record_type=Server,
    snapshot_parts={"server_facts": ServerFacts, "server_counts": ServerCounts},
    public_fields=_PUBLIC_FIELDS,
    anonymize=_anonymize,
    fold=_add_to_session,
    max_records=MAX_SERVERS,
)
