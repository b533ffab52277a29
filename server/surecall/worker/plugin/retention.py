"""How long an idle conversation's blocks stay reserved: until reserving costs more than recomputing.

Reserving a fraction of the cache for t seconds costs that fraction of t seconds of the worker. Recomputing it
costs the same fraction of the time to prefill the entire cache. That time is therefore the break-even idle
time, whatever the conversation's length.
"""

from collections import OrderedDict, deque
from collections.abc import Collection

INITIAL_BREAK_EVEN_SECONDS = 10.0
MAX_BREAK_EVEN_SECONDS = 60.0
PREFILL_DECAY = 0.98
MAX_SAMPLE_COUNT = 128
MAX_DISTRIBUTION_COUNT = 4096


def optimize_retention(idle_times: Collection[float], break_even_seconds: float) -> float:
    """Return the retention time with the best total of recomputation saved minus time reserved."""
    best_gain = best_seconds = elapsed_seconds = 0.0
    for hit_count, seconds in enumerate(sorted(idle_times), 1):
        if seconds > break_even_seconds:
            break
        elapsed_seconds += seconds
        gain = hit_count * break_even_seconds - elapsed_seconds - (len(idle_times) - hit_count) * seconds
        if gain > best_gain:
            best_gain, best_seconds = gain, seconds
    return best_seconds


class RetentionEstimator:
    """Learns idle times for each tenant, separately after tool calls and after text."""

    def __init__(self) -> None:
        self.break_even_seconds = INITIAL_BREAK_EVEN_SECONDS
        self._prefill_seconds = self._prefill_cache_fraction = 0.0
        self._idle_times: OrderedDict[tuple[str, bool], deque[float]] = OrderedDict()

    def record_prefill(self, cache_fraction: float, seconds: float) -> None:
        """A step computed `cache_fraction` of the cache's capacity in `seconds`."""
        self._prefill_seconds = PREFILL_DECAY * self._prefill_seconds + seconds
        self._prefill_cache_fraction = PREFILL_DECAY * self._prefill_cache_fraction + cache_fraction
        refill_seconds = self._prefill_seconds / self._prefill_cache_fraction
        self.break_even_seconds = min(refill_seconds, MAX_BREAK_EVEN_SECONDS)

    def record_idle_time(self, tenant: str, awaits_tool: bool, seconds: float) -> None:
        """`seconds` is infinite for a conversation that did not continue within the break-even time."""
        # With instant tools, jitter alone would otherwise exceed the retention time.
        seconds = max(seconds, 0.1 * self.break_even_seconds)
        self._idle_times.setdefault((tenant, awaits_tool), deque(maxlen=MAX_SAMPLE_COUNT)).append(seconds)
        self._idle_times.move_to_end((tenant, awaits_tool))
        if len(self._idle_times) > MAX_DISTRIBUTION_COUNT:
            self._idle_times.popitem(last=False)

    def get_retention_seconds(self, tenant: str, awaits_tool: bool) -> float:
        if idle_times := self._idle_times.get((tenant, awaits_tool)):
            # The margin covers idle times above the largest sample.
            return min(2 * optimize_retention(idle_times, self.break_even_seconds), self.break_even_seconds)
        return self.break_even_seconds if awaits_tool else 0.0
