import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.json import encode

from surecall.bench.datasets import read_examples
from surecall.bench.response import ReceivedToolCall
from surecall.bench.results import Batch, BenchmarkCase, Results, Sample
from surecall.bench.scoring import build_expectation, is_valid_call, matches_expected

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.text("ab ", max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner),
    max_leaves=6,
)


def build_call(arguments, name="f"):
    return ReceivedToolCall("", name, encode(arguments).decode())


@pytest.mark.parametrize(
    ("arguments", "acceptable", "is_correct"),
    [
        ({"a": "April 1,2024"}, {"a": ["april 1 2024"]}, True),
        ({"a": 5}, {"a": [5.0], "unit": ["cm", ""]}, True),
        ({"a": 5}, {"a": [5], "unit": ["cm"]}, False),
        ({"a": 5, "b": 1}, {"a": [5]}, False),
        ({"a": "5"}, {"a": [5]}, False),
        ({"a": True}, {"a": [1]}, False),
        ({"a": [2, 1]}, {"a": [[1, 2]]}, False),
        ({"a": [{"k": "V"}]}, {"a": [[{"k": ["u", "v"]}]]}, True),
        ({"a": {"k": "w"}}, {"a": [{"k": ["u", "v"]}]}, False),
        ([], {}, False),
    ],
)
def test_arguments_are_compared_by_bfcl_rules(arguments, acceptable, is_correct):
    assert matches_expected([build_call(arguments)], [{"f": acceptable}]) is is_correct


def test_calls_match_where_a_greedy_assignment_fails():
    expected = [{"f": {"a": [1, 2]}}, {"f": {"a": [1]}}]
    assert matches_expected([build_call({"a": 1}), build_call({"a": 2})], expected)
    assert not matches_expected([build_call({"a": 2}), build_call({"a": 2})], expected)
    assert not matches_expected([build_call({"a": 1})], expected)
    assert not matches_expected([build_call({"a": 1}), build_call({"a": 2}, "g")], expected)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(VALUES, min_size=1, max_size=4))
def test_calls_match_their_own_expectations_in_any_order(values):
    expected = [{"f": build_expectation({"a": value})} for value in values]
    calls = [build_call({"a": value}) for value in reversed(values)]
    assert matches_expected(calls, expected)
    assert not matches_expected([build_call({"a": "other"}), *calls[1:]], expected)


def test_calls_are_validated_against_their_schemas():
    schemas = {"f": {"properties": {"n": {"minimum": 1}}}, "broken": {"$ref": "#/missing"}}
    calls = [
        build_call({"n": 1}),
        build_call({"n": 0}),
        build_call([]),
        build_call({}, "unknown"),
        build_call({}, "broken"),
    ]
    assert [is_valid_call(call, schemas) for call in calls] == [True, False, False, False, None]
    assert is_valid_call(ReceivedToolCall("", "f", '{"n": 1.5e400}'), schemas)


def test_built_in_calls_are_valid():
    examples = read_examples(None)
    schemas = {example.name: example.schema for example in examples}
    assert [is_valid_call(build_call(example.arguments, example.name), schemas) for example in examples] == [
        True
    ] * 20


def test_summary_excludes_failures_from_times_and_throughput_only():
    def build_samples(scale):
        counts = {"prompt_tokens": 10, "cached_tokens": 4, "output_tokens": 3}
        return [
            Sample(id="", is_correct=True, call_ms=scale * index, digest=str(scale * index % 2), **counts)
            for index in range(1, 21)
        ]

    results, case = Results(title=""), BenchmarkCase("work", 1, True)
    slow_samples = [*build_samples(2), Sample(id="", failure="disconnected", is_correct=False)]
    results.batches = [
        Batch(case=case, target="a", seconds=2, samples=build_samples(1)),
        Batch(case=case, target="b", seconds=4, client_cpu_seconds=3, samples=slow_samples),
    ]
    _, row = results.build_rows()
    latency = row.times["call_ms"]
    assert (latency.median, latency.p95, latency.ratio) == (21, 38, 2)
    assert (row.responses_per_second, row.output_tokens_per_second, row.cached) == (5, 15, 0.4)
    assert [str(ratio) for ratio in (row.failed, row.correct, row.identical)] == ["1/21", "20/21", "10/20"]
    assert results.list_failures() == ["1 failed on b in work: disconnected"]
    assert "half a core" in results.list_warnings()[0]
