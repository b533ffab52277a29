"""Regular expressions for the validator, and as llguidance terminals over raw text or inside JSON strings."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

import jsonschema_rs
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from surecall.core.cache import SizedLRUCache

BYTES = LLTokenizer("byte")
MAX_BACKTRACKING = 1_000_000
_LIMITS = jsonschema_rs.FancyRegexOptions(backtrack_limit=MAX_BACKTRACKING)
BACKTRACKS = re.compile(r"\(\?<?[=!>]|\\[1-9bBk]")
"""Constructs that the validator's linear-time engine does not support."""
MAX_PATTERN_LENGTH = 2_000
_MAX_COMPILED_LENGTH = 100_000
# llguidance spends at most 200,000 on one mask, so an automaton that costs less in all cannot exhaust it.
_LEXER_LIMITS = LLParserLimits(initial_lexer_fuel=150_000)

_ESCAPE = r"\\(?:[pPux]\{[^}]*\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)"
_TOKEN_PATTERN = re.compile(
    rf"(?P<open>\((?:\?:|\?P?<[A-Za-z_]\w*>|(?!\?)))|(?P<operator>[|)^$]|(?:[*+?](?!\+)|\{{\d+(?:,\d*)?\}})\??)"
    rf"|(?P<set>\[\^?(?:{_ESCAPE}|[^]\\])*\])|(?P<single>{_ESCAPE}|[^(\[*+?])|(?P<other>.)",
    re.DOTALL,
)
_MEMBER = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_HYPHEN_BY_CLASS = re.compile(r"(?<=(?<!\\)\\[dws])-|(?<!\\)-(?=\\[dws])")
_ANY = r"[\x00-\U0010ffff]"
_NEEDS_ESCAPE = '"\\' + "".join(map(chr, range(32)))

COMPILED_REGEX_OVERHEAD = 4_000
"""Characters charged for each automaton, which is far larger than its pattern."""
_compiled_regexes: SizedLRUCache[Callable[[str], bool] | None] = SizedLRUCache(2_000_000)
_escaped_classes: SizedLRUCache[str] = SizedLRUCache(2_000_000)


class UnsupportedRegexError(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Pattern:
    """A regular expression that must match an entire string."""

    raw: str
    escaped: str
    """The same, for the inside of a JSON string."""


def compile_regex(pattern: str) -> Callable[[str], bool] | None:
    """The validator's search function for `pattern`, or None if it is malformed."""
    if len(pattern) > _MAX_COMPILED_LENGTH:
        return None
    try:
        return jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=_LIMITS).is_valid
    except ValueError:
        return None


def normalize_regex(pattern: str) -> str:
    """Rewrite JavaScript and Python syntax that the validator rejects: `[\\w-.]` and `\\Z`."""
    if compile_regex(pattern):
        return pattern
    return re.sub(r"(?<!\\)\\Z$", "$", _HYPHEN_BY_CLASS.sub(r"\\-", pattern))


def matches_regex(pattern: str, text: str, cache_salt: str | None) -> bool:
    """Match a key against a pattern of `patternProperties`."""
    size = len(pattern) + len(cache_salt or "") + COMPILED_REGEX_OVERHEAD
    search = _compiled_regexes.get_or_compute((cache_salt, pattern), lambda: (compile_regex(pattern), size))
    return search is not None and search(text)


def translate_regex(source: str, cache_salt: str | None = None) -> Pattern:
    """A regex in Rust's syntax that must match an entire string."""
    if len(source) > MAX_PATTERN_LENGTH:
        raise UnsupportedRegexError
    tokens: list[str] = []
    for branch in _split_branches(source):
        tokens += ["|", *(token for token in branch if token not in ("^", "$"))]
    escaped = [_escape_class_for_json(token, cache_salt) if token[0] == "[" else token for token in tokens]
    return Pattern(f"/(?:{''.join(tokens[1:])})/", f"/(?:{''.join(escaped[1:])})/")


def _split_branches(source: str) -> list[list[str]]:
    branches: list[list[str]] = [[]]
    depth = 0
    for match in _TOKEN_PATTERN.finditer(source):
        token, kind = match[0], match.lastgroup
        if kind == "other" or token == "[]":
            raise UnsupportedRegexError
        depth += (kind == "open") - (token == ")")
        if token == "|" and not depth:
            branches.append([])
        elif kind == "open":
            branches[-1].append("(?:")
        elif kind == "operator":
            branches[-1].append(token)
        else:
            branches[-1].append(_build_character_class(token))
    return branches


def _build_character_class(token: str) -> str:
    if token == ".":
        return r"[^\n]"
    if token == "[^]":
        return _ANY
    if token[0] != "[":
        return f"[{_escape_member(token)}]"
    if "[:" in token or "&&" in token or "--" in token:
        raise UnsupportedRegexError
    start = 2 if token[1] == "^" else 1
    members = _MEMBER.findall(token[start:-1])
    return (
        token[:start]
        + "".join(member if member == "-" else _escape_member(member) for member in members)
        + "]"
    )


def _escape_member(member: str) -> str:
    """One character or class escape, written so that it means the same anywhere in a Lark regex."""
    name = member[1:2]
    if not name or not name.isalnum():
        character = member[-1]
        return character if character.isalnum() else f"\\x{{{ord(character):x}}}"
    if name in "dDwWsSpPuxtnrfv":
        return member
    raise UnsupportedRegexError


def _escape_class_for_json(character_class: str, cache_salt: str | None) -> str:
    """The regex for the JSON-escaped form of `character_class`."""
    if len(character_class) == 3:
        return character_class

    def compute() -> tuple[str, int]:
        matcher = LLMatcher(BYTES, f"start: /{character_class}/", log_level=0)
        escapes = [
            re.escape(json.dumps(character)[1:-1])
            for character in _NEEDS_ESCAPE
            if matcher.validate_tokens([ord(character)])
        ]
        unescaped = rf'[{character_class}&&[^"\\\x00-\x1f]]'
        regex = f"(?:{'|'.join([unescaped, *escapes])})" if escapes else character_class
        return regex, len(character_class) + len(cache_salt or "") + len(regex)

    return _escaped_classes.get_or_compute((cache_salt, character_class), compute)


def fits_lexer_budget(terminal: str, definitions: str = "") -> bool:
    """To prove this intersection empty, llguidance must build every state of the automaton."""
    grammar = f'start: "." | EMPTY\nEMPTY: ({terminal} "a") & ~({terminal} /[ab]/)\n{definitions}'
    return not LLMatcher(BYTES, grammar, log_level=0, limits=_LEXER_LIMITS).is_error()
