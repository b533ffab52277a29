"""Finds the prefix of streamed JSON output that can be sent before the output is validated."""

import re

_STRING_TEXT = re.compile(r'(?:[^"\\\x00-\x1f]+|\\["\\bfnrt])*+')
_NUMBER_START = "-+.0123456789"
_NUMBER_END = re.compile(r"[,\]}\n]")
_INTEGER = r"-?(0|[1-9][0-9]*)"
_VALID_INTEGER = re.compile(rf"{_INTEGER}\s*")
_VALID_NUMBER = re.compile(rf"{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?\s*")


class JsonStreamBuffer:
    """The grammar allows any number and any escape, so that it truncates none. These are checked here.

    A number is held until it ends. From the first number or escape that may be invalid, all text is held.
    """

    def __init__(self, *, holds_all: bool, has_integers: bool) -> None:
        self.held_length = 0
        self._held: list[str] = []
        self._holds_all = holds_all
        self._valid_number = _VALID_INTEGER if has_integers else _VALID_NUMBER
        self._in_string = self._in_number = False

    def feed(self, text: str) -> str:
        """Returns the text that can be sent now."""
        self._held.append(text)
        self.held_length += len(text)
        if self._holds_all or (self._in_number and not _NUMBER_END.search(text)):
            return ""
        text = self.flush()
        end = self._find_sendable_end(text)
        self._held, self.held_length = [text[end:]], len(text) - end
        return text[:end]

    def flush(self) -> str:
        text, self._held, self.held_length = "".join(self._held), [], 0
        return text

    def _find_sendable_end(self, text: str) -> int:
        index, self._in_number = 0, False
        while index < len(text):
            if self._in_string:
                index = _STRING_TEXT.match(text, index).end()  # type: ignore[union-attr]
                if not text.startswith('"', index):
                    self._holds_all = text[index:] not in ("", "\\")
                    break
                self._in_string = False
            elif text[index] in _NUMBER_START:
                end = _NUMBER_END.search(text, index)
                if not end or not self._valid_number.fullmatch(text, index, end.start()):
                    self._in_number, self._holds_all = not end, bool(end)
                    break
                index = end.start()
            else:
                self._in_string = text[index] == '"'
            index += 1
        return index
