"""A client's own grammar: a regex, Lark or GBNF. It can describe text, and nothing else."""

import json
import re
from contextlib import suppress
from random import Random
from time import thread_time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from surecall.core.json_utils import JSON_STRING_PATTERN, quote_json_string
from surecall.core.request import GrammarFormat
from surecall.schema.constraint import SchemaCompileError, ValidationFailure
from surecall.schema.lark import RuleSet, build_literal
from surecall.schema.regex import BYTES, Pattern, UnsupportedRegexError, fits_lexer_budget, translate_regex

MAX_DEFINITION_LENGTH = 50_000
MAX_RULES = 1_200
_LIMITS = LLParserLimits(initial_lexer_fuel=300_000, max_grammar_size=50_000, verbose_errors=False)
_DRY_RUN_LIMITS = LLParserLimits(step_lexer_fuel=100_000, verbose_errors=False)
DRY_RUN_TOKEN_COUNT = 48
DRY_RUN_TIMEOUT_SECONDS = 1.5
_ALLOWED = re.compile(rb"[^\0]")
_REGEX = r"/(?:\\.|[^/\\])+/"
_SANITIZER_PATTERN = re.compile(
    rf"(?P<comment>(?:#|//)[^\n]*|%llguidance\s*\{{\s*\}})|{JSON_STRING_PATTERN}|{_REGEX}"
    # Tokens, other grammars, options, attributes, complements (which match tokens) and intersections.
    r"|(?P<forbidden><|@|%llguidance|%lark|=|~(?!\s*\d)|&)"
    r"|(?P<unclosed>[\"/])"
)
_TOKEN_PATTERN = re.compile(
    rf"(?P<low>{JSON_STRING_PATTERN})\s*\.\.\s*(?P<high>{JSON_STRING_PATTERN})|(?P<string>{JSON_STRING_PATTERN})|(?P<regex>{_REGEX})"
    r"|(?P<alias>->\s*[\w-]+)|(?:^[ \t]*[?!])?(?P<name>[A-Za-z_][\w-]*)|%",
    re.MULTILINE,
)
_IMPORT = re.compile(r"(?m)^%import common\.(LF|CR|NEWLINE|WS|WS_INLINE|DIGIT|INT|LETTER|WORD)\s*?$")
_COMMON_TERMINALS = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": "[0-9]",
    "INT": "[0-9]+",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
}


def _sanitize_match(match: re.Match[str]) -> str:
    if match.lastgroup == "forbidden":
        raise SchemaCompileError(f"the grammar may describe only text, so it cannot use {match[0]!r}")
    if match.lastgroup == "unclosed":
        raise SchemaCompileError(
            f"the grammar is invalid: the {match[0]} at character {match.start()} is never closed"
        )
    return " " if match.lastgroup == "comment" else match[0]


def _convert_to_lark(grammar_format: GrammarFormat) -> str:
    source = grammar_format.definition.removeprefix("\ufeff")
    if grammar_format.syntax == "regex":
        return f"start: /{regex_to_lark(source, '') or '(?:)'}/"
    if re.search(r"(?m)^[ \t]*root\s*::=", source):
        try:
            return gbnf_to_lark(source)
        except Exception as error:  # The converter raises nothing narrower.
            raise SchemaCompileError(f"the GBNF grammar is invalid: {error}") from error
    return source


def _convert_to_terminals(lark: str, cache_salt: str | None, *, in_json: bool) -> tuple[str, str]:
    """Return the start symbol, and the grammar with each rule converted to a uniquely named terminal."""
    prefix = RuleSet.build_name(f"{in_json}{lark}")

    def rename_symbol(name: str) -> str:
        return RuleSet.build_name(prefix + name).upper()

    def rewrite_match(match: re.Match[str]) -> str:
        if match["name"] or match["alias"]:
            return rename_symbol(match["name"]) if match["name"] else ""
        if match["string"]:
            text = json.loads(match[0])
            return build_literal(quote_json_string(text)[1:-1] if in_json else text)
        if match["regex"]:
            source = match[0][1:-1]
        elif match["low"]:
            source = "[{}-{}]".format(*(f"\\x{{{ord(json.loads(match[end])):x}}}" for end in ("low", "high")))
        else:
            raise UnsupportedRegexError
        pattern = translate_regex(source, cache_salt)
        return pattern.escaped if in_json else pattern.raw

    defined = _IMPORT.sub(lambda match: f"{match[1]}: /{_COMMON_TERMINALS[match[1]]}/", lark)
    return rename_symbol("start"), _TOKEN_PATTERN.sub(rewrite_match, defined)


class UserGrammar:
    def __init__(self, grammar_format: GrammarFormat, cache_salt: str | None = None) -> None:
        if len(grammar_format.definition) > MAX_DEFINITION_LENGTH:
            raise SchemaCompileError(f"the grammar is longer than {MAX_DEFINITION_LENGTH:,} characters")
        self._syntax = grammar_format.syntax
        self._lark = _SANITIZER_PATTERN.sub(_sanitize_match, _convert_to_lark(grammar_format))
        # llguidance descends into rules on the native stack.
        if sum(map(_TOKEN_PATTERN.sub("", self._lark).count, ":([{?*")) > MAX_RULES:
            raise SchemaCompileError(
                f"the grammar has more than {MAX_RULES:,} rules, groups and optional parts"
            )
        self._matcher = self._build_matcher(self._lark)
        self.pattern: Pattern | None = None
        """A grammar without recursion is one pattern, which fits inside any call format."""
        self.rules = RuleSet()
        with suppress(UnsupportedRegexError):
            raw, definitions = _convert_to_terminals(self._lark, cache_salt, in_json=False)
            if fits_lexer_budget(raw, definitions):
                escaped, escaped_definitions = _convert_to_terminals(self._lark, cache_salt, in_json=True)
                self.rules.lines |= {raw: definitions, escaped: escaped_definitions}
                self.pattern = Pattern(raw, escaped)
                self._matcher = self._build_matcher(f"start: {raw}\n{definitions}")

    @staticmethod
    def _build_matcher(lark: str) -> LLMatcher:
        matcher = LLMatcher(BYTES, f"%llguidance {{}}\n{lark}", log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise SchemaCompileError(f"the grammar is invalid: {matcher.get_error()[:500]}")
        return matcher

    def can_be_sampled(self, ll_tokenizer: LLTokenizer) -> bool:
        """A grammar that may be too costly for a worker is tried here, with half of a worker's fuel."""
        if self.pattern:
            return True
        matcher = LLMatcher(
            ll_tokenizer, f"%llguidance {{}}\n{self._lark}", log_level=0, limits=_DRY_RUN_LIMITS
        )
        rng, deadline = Random(0), thread_time() + DRY_RUN_TIMEOUT_SECONDS
        for _ in range(DRY_RUN_TOKEN_COUNT):
            allowed = bytearray(matcher.compute_logit_bias())
            if matcher.is_error():
                # Ordinary grammars overflow the parser on long whitespace runs, which only this test samples.
                return "lexer error" not in matcher.get_error()
            if thread_time() > deadline:
                return False
            allowed[ll_tokenizer.eos_token] = 0
            token = _ALLOWED.search(allowed, rng.randrange(len(allowed))) or _ALLOWED.search(allowed)
            if token:
                matcher.consume_token(token.start())
            else:
                matcher.reset()
        return True

    def build_expression(self, rules: RuleSet) -> str:
        if self.pattern:
            rules.include_rules(self.rules)
            return self.pattern.raw
        # A nested grammar has names of its own. It compiled alone, so it cannot close the brace.
        return rules.add_rule(f"%lark {{\n{self._lark}\n}}")

    def validate_value(self, text: str, path: str = "#") -> ValidationFailure | None:
        matcher, data = self._matcher.deep_copy(), text.encode()
        accepted_count = matcher.try_consume_tokens(list(data))
        if accepted_count == len(data) and matcher.is_accepting():
            return None
        rest = data[accepted_count : accepted_count + 40].decode(errors="ignore")
        return ValidationFailure(
            path, self._syntax, f"the text departs from the grammar at {rest or 'its end'!r}"
        )
