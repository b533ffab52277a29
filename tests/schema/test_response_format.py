"""Structured output and user grammars."""

import json

import pytest
from llguidance import LLMatcher

from dialects import helpers
from surecall.core.errors import InvalidRequestError
from surecall.core.request import GrammarFormat, JsonFormat
from surecall.schema.constraint import ValidationFailure
from surecall.schema.response_format import compile_response_format

INVALID_INPUT = [ValidationFailure("#/input", "lark", "")]
LINES = {"type": "object", "properties": {"lines": {"type": "integer"}, "tags": {"type": "array"}}}
BRACKETS = GrammarFormat("lark", 'start: "(" start ")" | "x"')
PATCH = GrammarFormat(
    "lark",
    """start: "*** Begin Patch" LF hunk+ "*** End Patch" LF?
hunk: "*** Add File: " name LF added+ | "*** Delete File: " name LF  // a comment with <angles>
name: /(.+)/
added: "+" /(.*)/ LF -> line
%import common.LF
""",
)


def is_accepted(output_format, text):
    constraint, tokenizer = compile_response_format(output_format), helpers.get_small_tokenizer()
    matcher = LLMatcher(
        tokenizer.ll_tokenizer,
        constraint.fragment.rules.build_grammar(constraint.fragment.expression),
        log_level=0,
    )
    return helpers.accepts_tokens(matcher, tokenizer.encode_marked(tokenizer.mark_special_tokens(text)))


@pytest.mark.parametrize("output_format", [JsonFormat(), JsonFormat(json.dumps(LINES))])
def test_usual_layouts_are_allowed_and_whitespace_is_bounded(output_format):
    value = {"tags": [{"a": []}, "\u00e9\n"], "lines": 3}
    for options in ({}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}):
        assert is_accepted(output_format, json.dumps(value, **options))
    for text in (
        " {}",
        "{} ",
        "{\n\n}",
        "{" + " " * 99 + "}",
        '{"lines":\n\n3}',
        "[]",
    ):
        assert not is_accepted(output_format, text)
    assert compile_response_format(output_format).is_exact


def test_structured_output_need_not_be_an_object():
    output_format = JsonFormat('{"type": "array", "items": {"enum": ["a", 1]}, "uniqueItems": true}')
    assert is_accepted(output_format, '["a", 1, 1]')
    assert not compile_response_format(output_format).is_exact
    assert compile_response_format(output_format).validate_value('["a", 1, 1]').keyword == "uniqueItems"


def test_an_escaped_key_is_validated_as_the_declared_key():
    output_format = JsonFormat(json.dumps({**LINES, "additionalProperties": {"type": "string"}}))
    assert is_accepted(output_format, '{"other": "x"}')
    assert compile_response_format(output_format).validate_value('{"\\u006cines": "x"}').keyword == "type"


@pytest.mark.parametrize(
    ("output_format", "valid", "invalid"),
    [
        (GrammarFormat("regex", r"[a-c]+/\d{2}"), "ab/12", "ab/123"),
        (GrammarFormat("regex", "(?i)yes|no"), "YES", "yesno"),
        (GrammarFormat("regex", ".*"), "a", "a<|sep|>"),
        (GrammarFormat("regex", 'a/ | "b" | /c'), "a/ ", "b"),
        (GrammarFormat("lark", '\ufeffroot ::= "a" n\r\nn ::= [0-9]+\r\n'), "a12", "a"),
        (GrammarFormat("lark", 'start: "a".."c"+ "!"~2\n%ignore " "'), "a b!!", "a b!"),
        (GrammarFormat("lark", 'start: "<|sep" "|>"?'), "<|sep", "<|sep|>"),
        (BRACKETS, "((x))", "((x)"),
    ],
)
def test_a_user_grammar_accepts_only_matching_text(output_format, valid, invalid):
    assert is_accepted(output_format, valid)
    assert compile_response_format(output_format).validate_value(valid) is None
    assert not is_accepted(output_format, invalid)


@pytest.mark.parametrize(
    "definition",
    [
        "start: <|sep|>",
        "start: <[1]>",
        "start: ANY\nANY: ~/a/",
        "start: @other",
        'start[max_tokens=1]: "a"',
        '%llguidance {"allow_invalid_utf8": true}\nstart: "a"',
        '%llg%llguidance {}uidance {"no_forcing": true}\nstart: "a"',
        r"start: /(?-u:\xff)/",
        'start: "a"\n}\nother: %lark {\nstart: "b"',
        'start: "a"\n}',
        "start: missing",
        'start: "a',
        "root ::= (",
        "".join(f'r{n}: "a" r{n + 1}\n' for n in range(2000)),
    ],
    ids=lambda definition: definition[:20],
)
def test_a_bad_grammar_is_a_bad_request(definition):
    with pytest.raises(InvalidRequestError, match="response format"):
        compile_response_format(GrammarFormat("lark", definition))


@pytest.mark.parametrize("family", helpers.CALL_FORMATS)
def test_a_custom_tools_grammar_is_validated_first_and_enforced_in_a_repair(family):
    patch = '*** Begin Patch\n*** Add File: a "b".py\n+print("\\n")\t# é\n+\n*** End Patch'
    tool = helpers.build_tool(None, input_format=PATCH)
    assert helpers.get_outcome(family, tool, {"input": patch}) == {"input": patch}
    invalid = {"input": patch.replace("+print", "print")}
    assert helpers.get_outcome(family, tool, invalid) == "validation"
    assert helpers.get_outcome(family, tool, invalid, failures=INVALID_INPUT) == "grammar"
    assert helpers.get_outcome(family, tool, {"input": patch}, failures=INVALID_INPUT) == {"input": patch}


@pytest.mark.parametrize(
    ("family", "stage"), [("k3", "grammar"), ("hermes", "validation"), ("qwen", "validation")]
)
def test_a_recursive_input_grammar_is_always_validated(family, stage):
    tool = helpers.build_tool(None, input_format=BRACKETS)
    assert helpers.get_outcome(family, tool, {"input": "((x))"}) == {"input": "((x))"}
    assert helpers.get_outcome(family, tool, {"input": "((x)"}) == "validation"
    assert helpers.get_outcome(family, tool, {"input": "((x)"}, failures=INVALID_INPUT) == stage
