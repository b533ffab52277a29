"""Decodes a stream of server-sent events."""


class SseDecoder:
    """Lines end with LF or CRLF. Comments and fields other than `data` are ignored."""

    def __init__(self) -> None:
        self._partial_line: list[bytes] = []
        self._data_lines: list[bytes] = []

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the data of each event that `chunk` completes, without surrounding whitespace."""
        lines = chunk.split(b"\n")
        unterminated = lines.pop()
        if lines and self._partial_line:
            lines[0] = b"".join([*self._partial_line, lines[0]])
            self._partial_line.clear()
        if unterminated:
            self._partial_line.append(unterminated)
        events = []
        for line in lines:
            if line[:5] == b"data:":
                self._data_lines.append(line[5:].strip())
            elif self._data_lines and line in (b"", b"\r"):
                events.append(b"\n".join(self._data_lines))
                self._data_lines.clear()
        return events
