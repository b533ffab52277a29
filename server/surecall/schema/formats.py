"""The standard `format` values that the grammar of a repair enforces. Validation enforces all of them."""

from functools import cache

import jsonschema_rs

from surecall.schema.regex import Pattern, translate_regex

KNOWN_FORMATS = frozenset(jsonschema_rs.known_formats(jsonschema_rs.Draft202012))

# Many parsers reject the year 0000.
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_MULTIPLE_OF_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"({_CLOCK}:[0-5]\d(\.\d+)?([Zz]|[+-]{_CLOCK})|23:59:60(\.\d+)?[Zz])"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_LABEL = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"

_REGEXES = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    # These also match some invalid strings.
    "duration": r"P(\d+W|(\d+[YMD])+(T(\d+[HMS])+)?|T(\d+[HMS])+)",
    "email": rf'({_WORD}(\.{_WORD})*|"[ -~]*")@({_HOST}|\[[\w:.]+\])',
    "hostname": _HOST,
    "ipv6": r"[0-9a-fA-F]{0,4}(:[0-9a-fA-F]{0,4}){2,8}(\.\d{1,3}){0,3}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:([\w!#$&'()*+,./:;=?@\[\]~-]|%{_HEX}{_HEX})*",
}


def get_format_pattern(name: str) -> Pattern | None:
    return _translate_format(name) if name in _REGEXES else None


@cache
def _translate_format(name: str) -> Pattern:
    # llguidance's `\d` and `\w` match all of Unicode. `\w` occurs only inside character classes.
    return translate_regex(_REGEXES[name].replace(r"\d", "[0-9]").replace(r"\w", "0-9A-Za-z_"))
