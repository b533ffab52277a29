"""The admission policy on a virtual clock. One segment is one block, and the cache has 100."""

import itertools
import math
import random

import pytest

from surecall.core.admission_hints import encode_call_markers, get_tenant, has_call_marker
from surecall.worker.plugin.admission import MAX_HOLD_SECONDS, AdmissionPolicy, Footprint
from surecall.worker.plugin.retention import (
    INITIAL_BREAK_EVEN_SECONDS,
    RetentionEstimator,
    optimize_retention,
)


class PolicyHarness:
    def __init__(self):
        self.now = 0.0
        self.policy = AdmissionPolicy(100, 1, lambda: self.now)
        self.histories = {}

    def add_request(self, name, length, *, tenant="key", shared_length=0):
        self.now += 0.001
        history = [(tenant, name if index >= shared_length else "", index) for index in range(length)]
        self.histories[name] = Footprint(segment_hashes=history, private_blocks=0)
        return self.policy.add_request(name, tenant, history, self.histories[name])

    def finish_request(self, name, *, awaits_tool=True):
        footprint = self.histories[name]
        self.policy.finish_request(name, footprint.segment_hashes[-1], footprint, awaits_tool=awaits_tool)

    def run_turn(self, name, length, *, awaits_tool=True, **options):
        assert self.add_request(name, length, **options)
        self.finish_request(name, awaits_tool=awaits_tool)

    def advance_clock(self, seconds):
        self.now += seconds
        return self.policy.release_requests()


@pytest.fixture
def harness():
    return PolicyHarness()


def test_shared_prefix_is_counted_once(harness):
    assert all(harness.add_request(name, 60, shared_length=50) for name in "abcd")
    assert not harness.add_request("e", 60, shared_length=50)


def test_conversation_awaiting_a_tool_starts_before_held_requests(harness):
    harness.run_turn("agent", 60)
    assert not harness.add_request("new", 60)
    assert harness.advance_clock(1) == []
    assert harness.add_request("agent", 70)


def test_turn_ending_in_text_releases_its_blocks_until_such_turns_continue(harness):
    harness.run_turn("chat", 60, awaits_tool=False)
    harness.advance_clock(0)
    assert harness.policy.blocks.total == 0
    harness.advance_clock(2)
    harness.run_turn("chat", 61, awaits_tool=False)
    harness.advance_clock(2)
    assert harness.policy.blocks.total == 61


def test_abandoned_conversation_is_released(harness):
    harness.run_turn("abandoned", 60)
    assert not harness.add_request("new", 60)
    assert harness.advance_clock(INITIAL_BREAK_EVEN_SECONDS) == ["new"]


def test_compacted_history_replaces_the_original_after_its_retention_time(harness):
    harness.run_turn("original", 70, shared_length=10)
    assert harness.add_request("compacted", 20, shared_length=10)
    harness.advance_clock(INITIAL_BREAK_EVEN_SECONDS)
    assert harness.policy.blocks.total == 20


def test_growth_suspends_the_newest_conversation_which_then_resumes_first(harness):
    for name in "abc":
        harness.run_turn(name, 30)
    assert not harness.add_request("new", 30)
    assert harness.add_request("a", 50)
    assert not harness.add_request("c", 31)
    assert harness.add_request("b", 31)
    harness.finish_request("b", awaits_tool=False)
    assert harness.advance_clock(0) == ["c"]


def test_history_above_the_watermarks_starts_on_an_empty_cache(harness):
    assert not harness.add_request("long", 99)
    assert harness.advance_clock(0) == ["long"]


def test_request_held_for_the_maximum_time_starts_and_stays_resident(harness):
    assert harness.add_request("endless", 60)
    assert not harness.add_request("held", 60)
    assert harness.advance_clock(MAX_HOLD_SECONDS - 1) == []
    assert harness.advance_clock(1.5) == ["held"]
    harness.finish_request("held")
    assert harness.add_request("held", 61)


def test_key_within_its_share_displaces_a_key_above_it(harness):
    for name in "abc":
        harness.run_turn(name, 30, tenant="heavy")
    assert not harness.add_request("d", 30, tenant="heavy")
    assert harness.add_request("e", 40, tenant="light")
    assert harness.policy.blocks.by_tenant == {"heavy": 30, "light": 40}
    assert not harness.add_request("f", 40, tenant="light")


def test_client_salt_does_not_create_a_tenant():
    assert get_tenant("key") == get_tenant("key.first") == get_tenant("key.second") != get_tenant("other")


@pytest.mark.parametrize("seed", range(20))
def test_random_traffic_meets_the_hold_bound_and_leaks_nothing(harness, seed):
    rng, policy = random.Random(seed), harness.policy
    lengths, tenants, running, held_since = {}, {}, set(), {}
    for _ in range(600):
        name = rng.choice("abcdefghijklmnop")
        if name in running or (name in held_since and rng.random() < 0.02):
            harness.finish_request(name, awaits_tool=rng.random() < 0.8)
            running.discard(name)
            held_since.pop(name, None)
        elif name not in held_since:
            lengths[name] = rng.randint(1, 99) if rng.random() < 0.1 else min(lengths.get(name, 5) + 2, 99)
            tenant = tenants.setdefault(name, rng.choice("xyz"))
            if harness.add_request(name, lengths[name], tenant=tenant, shared_length=4):
                running.add(name)
            else:
                held_since[name] = harness.now
        for released in harness.advance_clock(rng.expovariate(2)):
            del held_since[released]
            running.add(released)
        assert all(harness.now - since < MAX_HOLD_SECONDS for since in held_since.values())
        running_segments = {segment for name in running for segment in harness.histories[name].segment_hashes}
        assert policy.blocks.total >= len(running_segments)
    for name in running | held_since.keys():
        harness.finish_request(name)
    assert harness.advance_clock(3600) == []
    assert (policy.blocks.total, policy.blocks.by_tenant, policy.held) == (0, {}, {})
    assert not (policy._idle_by_prefix or policy._timers or policy.blocks._reference_counts)


@pytest.mark.parametrize("seed", range(20))
def test_retention_time_equals_the_exhaustive_optimum(seed):
    rng = random.Random(seed)
    idle_times = [rng.choice([rng.uniform(0, 3), rng.uniform(0, 30), math.inf]) for _ in range(30)]

    def get_gain(retention):
        return sum(10 * (seconds <= retention) - min(seconds, retention) for seconds in idle_times)

    best_gain = max(get_gain(seconds) for seconds in [0, *idle_times] if seconds <= 10)
    assert get_gain(optimize_retention(idle_times, 10)) == pytest.approx(best_gain)


def test_slow_tools_of_one_key_end_its_retention_only():
    estimator = RetentionEstimator()
    estimator.record_idle_time("slow", True, math.inf)
    assert estimator.get_retention_seconds("slow", True) == 0
    assert estimator.get_retention_seconds("other", True) > 0


def test_call_marker_matches_complete_token_ids_only():
    markers = encode_call_markers([(1, 2), (12,)])
    for output in itertools.product([1, 2, 11, 12, 21], repeat=3):
        assert has_call_marker(output, markers) == (12 in output or (1, 2) in itertools.pairwise(output))
    assert not has_call_marker([1], encode_call_markers([]))
