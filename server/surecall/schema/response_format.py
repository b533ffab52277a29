"""Compiles a response format to a constraint on structured output."""

from collections.abc import Sequence
from functools import partial

import msgspec
from llguidance import LLTokenizer

from surecall.core.cache import SizedLRUCache
from surecall.core.errors import InvalidRequestError
from surecall.core.request import GrammarFormat, JsonFormat, OutputFormat
from surecall.schema.compiler import CompiledSchema
from surecall.schema.constraint import Constraint, GrammarFragment, SchemaCompileError, ValidationFailure
from surecall.schema.emitter import JsonSyntax, LarkEmitter
from surecall.schema.lark import RuleSet
from surecall.schema.regex import BYTES
from surecall.schema.user_grammar import UserGrammar

_WHITESPACE = r"( |\r?\n[ \t]{0,64})"
_ANY_LAYOUT = JsonSyntax(comma=f",{_WHITESPACE}?", colon=": ?", padding=_WHITESPACE)
_constraints: SizedLRUCache[Constraint] = SizedLRUCache(8_000_000)


def compile_response_format(
    output_format: OutputFormat, ll_tokenizer: LLTokenizer = BYTES, cache_salt: str | None = None
) -> Constraint:
    def compute() -> tuple[Constraint, int]:
        try:
            constraint = (
                _compile_json_format(output_format, cache_salt)
                if isinstance(output_format, JsonFormat)
                else _compile_grammar_format(output_format, ll_tokenizer, cache_salt)
            )
        except (SchemaCompileError, msgspec.DecodeError, RecursionError) as error:
            raise InvalidRequestError(f"the response format cannot be used: {error}") from error
        return constraint, len(repr(output_format)) + len(cache_salt or "") + constraint.fragment.rules.size

    return _constraints.get_or_compute((output_format, ll_tokenizer, cache_salt), compute)


def _compile_json_format(output_format: JsonFormat, cache_salt: str | None) -> Constraint:
    source = output_format.schema or '{"type": "object"}'
    schema = CompiledSchema(
        msgspec.json.decode(source), "structured_output", output_format.strict, cache_salt
    )

    def build_fragment(failures: Sequence[ValidationFailure]) -> GrammarFragment:
        emitter = LarkEmitter(schema, _ANY_LAYOUT, source, failures)
        expression = emitter.emit_value(emitter.get_types(schema.root))
        return GrammarFragment(emitter.finish_rules(), expression)

    # Exact output is streamed and cannot be retracted. Both values of a duplicate key satisfy the schema.
    is_streamed = not any(unenforced.is_validated for unenforced in schema.unenforced_keywords)
    return Constraint(
        fragment=build_fragment(()),
        build_repair=build_fragment,
        unenforced_keywords=tuple(schema.unenforced_keywords),
        validate_value=partial(schema.validate_text, allows_duplicate_keys=is_streamed),
        backtracks=schema.backtracks,
        has_integers=schema.has_integers,
    )


def _compile_grammar_format(
    output_format: GrammarFormat, ll_tokenizer: LLTokenizer, cache_salt: str | None
) -> Constraint:
    grammar, rules = UserGrammar(output_format, cache_salt), RuleSet()
    if not grammar.can_be_sampled(ll_tokenizer):
        raise SchemaCompileError("the grammar is too ambiguous to sample from; simplify its repetitions")
    fragment = GrammarFragment(rules, grammar.build_expression(rules))
    return Constraint(
        fragment=fragment,
        build_repair=lambda failures: fragment,
        unenforced_keywords=(),
        validate_value=grammar.validate_value,
        is_json=False,
    )
