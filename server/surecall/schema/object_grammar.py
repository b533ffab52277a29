"""A grammar for members that come in any order, each once, with the required ones present."""

from dataclasses import dataclass

from surecall.schema.lark import RuleSet

MAX_TRACKED_PROPERTIES = 64
"""A parametric rule has this many bits to remember members by."""
_MEMBER_BITS_WITH_COUNTER = 50


@dataclass(frozen=True, slots=True)
class ObjectMembers:
    """Lark expressions. At most `MAX_TRACKED_PROPERTIES` members, unless all are required."""

    required: list[str]
    optional: list[str]
    repeatable: list[str]

    def build_expression(self, rules: RuleSet, comma: str, closer: str) -> str | None:
        """One member or more, then `closer`. None if there is no member to write."""
        unique_members = self.required + self.optional
        repeatable = rules.add_rule(" | ".join(self.repeatable)) if self.repeatable else None
        # Repetition is left-recursive, so a long map does not fill one of llguidance's rows when it closes.
        trailing = f"({comma} {repeatable})* " if repeatable else ""
        if not unique_members:
            return repeatable and f"{repeatable} {trailing}{closer}"
        if len(unique_members) == 1 and not repeatable:
            return f"{unique_members[0]} {closer}"
        transitions, close_condition, all_seen = self._build_transitions(unique_members)
        name = rules.build_name(repr((self, comma, closer)))
        first, after, rest = name, f"{name}a", f"{name}r"
        if repeatable:
            rules.define_rule(f"{after}::_ ", f"{trailing}{rest}::_")
        else:
            after = rest
        choices = (
            f"{member} {after}::{update} %if {condition}"
            for member, (update, condition) in zip(unique_members, transitions, strict=True)
        )
        rules.define_rule(f"{first}::_ ", "\n | ".join(choices))
        rules.define_rule(
            f"{rest}::_ ", f"{closer}{close_condition}\n | {comma} {first}::_ %if not({all_seen})"
        )
        # Recursion must come back through a plain rule: llguidance panics if it meets `::0x0` first.
        return rules.add_rule(f"{first}::0x0 | {repeatable} {after}::0x0" if repeatable else f"{first}::0x0")

    def _build_transitions(self, unique_members: list[str]) -> tuple[list[tuple[str, str]], str, str]:
        """Each member's bit update and condition, then the conditions for closing and for all seen."""
        bit_count = (
            len(unique_members)
            if len(unique_members) <= MAX_TRACKED_PROPERTIES
            else _MEMBER_BITS_WITH_COUNTER
        )
        transitions = [(f"set_bit({bit})", f"bit_clear({bit})") for bit in range(bit_count)]
        all_seen = f"is_ones([0:{bit_count}])"
        if bit_count == len(unique_members):
            return transitions, f" %if is_ones([0:{len(self.required)}])" if self.required else "", all_seen
        # The remaining bits count off the other members, which keep their order among themselves.
        counter = f"[{bit_count}:{MAX_TRACKED_PROPERTIES}]"
        transitions += [
            (f"incr({counter})", f"eq({counter}, {index})")
            for index in range(len(unique_members) - bit_count)
        ]
        all_seen = f"and({all_seen}, eq({counter}, {len(unique_members) - bit_count}))"
        return transitions, f" %if {all_seen}", all_seen
