"""What the rules for a server share: its last two minutes, and its settings."""

from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import NamedTuple

from gputop import commandline, units
from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.serving.log import WINDOW_S, ServerLog
from gputop.advisor.serving.traffic import latency
from gputop.samples import ServerCounts

LEAST_S, LEAST_READINGS = 15, 5  # before the traffic is judged
STANDING_SHARE = 0.5  # a queue that is there for less of the time is only bursts being worked off
server_advice = partial(Advice, grade="server")


class Engine(NamedTuple):
    """One inference engine's flags, limits and terms."""

    sequences_flag: str
    context_flag: str
    memory_share_flag: str
    fp8_cache_dtype: str
    max_memory_share: float  # SGLang's share leaves out activations and CUDA graphs, and vLLM's does not
    cache_full_pct: float  # SGLang stops admitting early, to leave the running requests room to grow
    preempted_word: str


ENGINES = {
    "vLLM": Engine("--max-num-seqs", "--max-model-len", "--gpu-memory-utilization", "fp8", 0.95, 85, "preempted"),
    "SGLang": Engine(
        "--max-running-requests", "--context-length", "--mem-fraction-static", "fp8_e4m3", 0.9, 75, "retracted"
    ),
}


class ServerWindow:
    """A server's recent readings and traffic, with its settings."""

    def __init__(self, observation: Observation, log: ServerLog) -> None:
        self.observation, self.log, self.facts = observation, log, log.facts
        self.engine = ENGINES.get(log.facts.engine, ENGINES["vLLM"])
        self.traffic = log.traffic(WINDOW_S)
        self.replicas = log.facts.replicas or 1
        self.readings = [scrape.counts for scrape in log.scrapes]
        # The readings with a queue. Gauges stand still once the work stops, so a queue counts only while tokens move.
        self.queued = [scrape.counts for scrape in log.scrapes if scrape.made_progress and scrape.counts.waiting]
        self.is_long_enough = self.traffic.seconds >= LEAST_S and len(self.readings) >= LEAST_READINGS
        self.kv_cache_dtype = log.facts.kv_cache_dtype or observation.from_commands(commandline.kv_dtype_option)

    def are_most(self, readings: Sequence[ServerCounts]) -> bool:
        """Return whether these are at least half of the window's readings, and the window is long enough to judge."""
        return self.is_long_enough and len(readings) >= STANDING_SHARE * len(self.readings)

    @property
    def has_standing_queue(self) -> bool:
        """Whether requests were waiting in at least half of the window's readings, and not only in bursts."""
        return self.are_most(self.queued)

    def with_full_cache(self, readings: Sequence[ServerCounts]) -> list[ServerCounts]:
        """Return those of the readings in which the KV cache was too full to admit more requests."""
        return [reading for reading in readings if (reading.kv_cache_pct or 0) >= self.engine.cache_full_pct]

    @property
    def replicas_per_limit(self) -> int:
        """How many replicas share the limit that the server's flag on concurrent sequences sets.

        It is 1, except that SGLang with data-parallel attention divides the limit among all of its replicas.
        """
        return self.replicas if self.observation.from_commands(commandline.shares_attention) else 1

    @property
    def stated_sequence_limit(self) -> float | None:
        """The limit on one replica's sequences, if the server's command line gives one."""
        option = self.observation.from_commands(commandline.sequences_option)
        return option.value / self.replicas_per_limit if option else None

    @property
    def has_own_gpus(self) -> bool:
        """Whether the server's GPUs are known, and nothing else uses them."""
        tracks = self.observation.tracks
        return bool(tracks) and all(track.server is self.log for track in tracks)

    def queue_evidence(self) -> str:
        """Return a line that says how often requests waited, and how many."""
        waiting, running = median_of(self.queued, "waiting"), median_of(self.queued, "running")
        share = units.percent(100 * len(self.queued) / len(self.readings))
        when = f"for {share} of the last {units.duration(self.traffic.seconds)}"
        return f"requests waited {when}: typically {waiting:,.0f}, with {running:,.0f} running"

    def latency_evidence(self) -> tuple[str, ...]:
        """Return a line with the time to the first token, or no line if that is unknown."""
        first_token_s = self.log.latencies(self.traffic)["first_token"]
        if not first_token_s["p50"]:
            return ()
        p50, p95 = latency(first_token_s["p50"]), latency(first_token_s["p95"])
        return (f"the first token takes {p50}, and {p95} at the 95th percentile",)


def median_of(readings: Sequence[ServerCounts], field: str) -> float:
    """Return the median of one field of the readings, or 0 if none has it."""
    values = [getattr(reading, field) for reading in readings]
    return float(median([value for value in values if value is not None] or [0]))


def round_down(sequences: float) -> int:
    """Round a count down to four significant bits, so that the advice does not change with every reading."""
    step = 1 << max(int(sequences).bit_length() - 4, 0)
    return max(int(sequences) // step * step, 1)
