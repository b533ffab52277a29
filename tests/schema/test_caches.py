"""The caches of regexes and grammars are bounded by size, and are separate for each cache salt."""

import asyncio
import json
import pickle
import weakref

import pytest

from support.server import create_scripted_model
from support.turns import build_request, build_tool
from surecall.core.request import GrammarFormat, JsonFormat, Tool
from surecall.schema import lark, regex
from surecall.schema.compiler import CompiledSchema

PATTERN_SCHEMA = {"properties": {"name": {}}, "patternProperties": {"^private": {"type": "integer"}}}
REGEX_FORMAT = GrammarFormat("regex", "[private]+")


def record_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)

    def record_call(*arguments, **options):
        calls.append(arguments)
        return function(*arguments, **options)

    monkeypatch.setattr(module, name, record_call)
    return calls


@pytest.mark.parametrize(
    ("module", "name", "fields"),
    [
        (regex, "compile_regex", {"tools": [build_tool("store", value=PATTERN_SCHEMA)]}),
        (regex, "compile_regex", {"output_format": JsonFormat(json.dumps(PATTERN_SCHEMA))}),
        (regex, "LLMatcher", {"tools": [Tool.from_function({"name": "write"}, REGEX_FORMAT)]}),
        (regex, "LLMatcher", {"output_format": REGEX_FORMAT}),
        (lark, "LLMatcher", {}),
    ],
)
def test_a_request_reuses_no_compilation_of_another_cache_salt(module, name, fields, monkeypatch, request):
    model, calls = create_scripted_model(), record_calls(monkeypatch, module, name)
    monkeypatch.setattr(lark, "_MAX_UNCHECKED_LENGTH", 0)

    def count_compilations(cache_salt):
        calls.clear()
        asyncio.run(model.prepare_turn(build_request(cache_salt=request.node.name + cache_salt, **fields)))
        return len(calls)

    first_count = count_compilations("first")
    assert first_count > 0
    assert (count_compilations("first"), count_compilations("second")) == (0, first_count)


def test_validation_of_an_unpickled_schema_uses_its_cache_salt(monkeypatch):
    calls = record_calls(monkeypatch, regex, "compile_regex")
    for cache_salt in ("first", "first", "second"):
        schema = CompiledSchema({"patternProperties": {"^pickled": {}}}, "arguments", False, cache_salt)
        assert pickle.loads(pickle.dumps(schema)).validate_text('{"pickled": 1}') is None
    assert len(calls) == 2


@pytest.mark.parametrize(("length", "count", "max_retained"), [(100_000, 50, 20), (5, 1_000, 500)])
def test_retained_regexes_are_bounded_by_size(monkeypatch, length, count, max_retained):
    retained = weakref.WeakSet()

    def compile_regex(pattern):
        retained.add(search := lambda text: True)
        return search

    monkeypatch.setattr(regex, "compile_regex", compile_regex)
    for index in range(count):
        regex.matches_regex(str(index).zfill(length), "key", "size test")
    assert 0 < len(retained) <= max_retained
