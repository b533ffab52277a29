import weakref

import pytest

from surecall.core import cache
from surecall.core.cache import ENTRY_OVERHEAD, IDLE_TIMEOUT_SECONDS, SizedLRUCache


class Value:
    pass


class CacheHarness:
    """A cache for 1,000 entries with a fake clock. Records misses and retained values."""

    def __init__(self):
        self.cache = SizedLRUCache(1000 * ENTRY_OVERHEAD)
        self.retained = weakref.WeakValueDictionary()
        self.now = self.miss_count = 0

    def request_key(self, key, character_count=0):
        def compute():
            self.miss_count += 1
            self.retained[key] = value = Value()
            return value, character_count

        self.cache.get_or_compute(key, compute)


@pytest.fixture
def harness(monkeypatch):
    harness = CacheHarness()
    monkeypatch.setattr(cache, "monotonic", lambda: harness.now)
    return harness


def test_idle_entries_are_evicted_before_the_size_limit(harness):
    for harness.now in range(5 * IDLE_TIMEOUT_SECONDS):
        harness.request_key("system prompt")
        harness.request_key(harness.now)
    assert len(harness.retained) == IDLE_TIMEOUT_SECONDS + 1
    assert harness.miss_count == 5 * IDLE_TIMEOUT_SECONDS + 1


def test_idle_entries_still_hit_when_a_conversation_resumes(harness):
    for harness.now, length in [(0, 50), (10 * IDLE_TIMEOUT_SECONDS, 52), (20 * IDLE_TIMEOUT_SECONDS, 54)]:
        for message in range(length):
            harness.request_key(message)
    assert harness.miss_count == 54


def test_a_full_cache_evicts_in_lru_order(harness):
    for key in [*range(1000), 0, *range(1000, 1500)]:
        harness.request_key(key)
    assert set(harness.retained) == {0, *range(501, 1500)}


def test_an_oversized_entry_evicts_nothing(harness):
    harness.request_key("small")
    harness.request_key("huge", 1000 * ENTRY_OVERHEAD)
    assert set(harness.retained) == {"small"}
