"""What a schema or a client's grammar compiles to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from surecall.schema.lark import RuleSet


@dataclass(frozen=True, slots=True)
class UnenforcedKeyword:
    """A keyword that the grammar of a first attempt does not enforce."""

    path: str
    """Its location in the schema, such as `#/properties/tags`."""
    keyword: str
    is_validated: bool = True
    """Validation enforces it. If not, nothing does: it is malformed, or a reference has no target."""


@dataclass(frozen=True, slots=True)
class ValidationFailure:
    path: str
    """The location in the value, such as `#/tags/0`."""
    keyword: str
    message: str


@dataclass(frozen=True, slots=True, eq=False)
class GrammarFragment:
    """A Lark expression, and the rules that it refers to."""

    rules: RuleSet
    expression: str


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Constraint:
    fragment: GrammarFragment
    """The grammar of a first attempt."""
    build_repair: Callable[[Sequence[ValidationFailure]], GrammarFragment]
    """The grammar of an attempt whose prompt reports these failures."""
    unenforced_keywords: tuple[UnenforcedKeyword, ...]
    validate_value: Callable[[str], ValidationFailure | None]
    """The first failure of a call's arguments or of structured output."""
    backtracks: bool = False
    """`validate_value` runs backtracking regexes, which hold the GIL. It can be pickled for a subprocess."""
    is_json: bool = True
    has_integers: bool = True
    """Some number in the value must be an integer."""

    @property
    def is_exact(self) -> bool:
        """The grammar enforces all that validation does, except for the syntax of numbers and escapes."""
        return not any(unenforced.is_validated for unenforced in self.unenforced_keywords)


class SchemaCompileError(Exception):
    """A schema or grammar is rejected. The message gives the path and the reason."""


def join_pointer(base: str, *segments: str | int) -> str:
    return base + "".join("/" + str(segment).replace("~", "~0").replace("/", "~1") for segment in segments)


def split_pointer(path: str) -> list[str]:
    return [segment.replace("~1", "/").replace("~0", "~") for segment in path.split("/")[1:]]
