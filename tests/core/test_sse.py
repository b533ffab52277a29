from hypothesis import given
from hypothesis import strategies as st

from surecall.core.sse import SseDecoder

STREAM = (
    ': ping\n\nevent: delta\ndata: {"a":\n: comment\ndata:1}\n\nid: 7\n\ndata: [DONE]\n\ndata: unfinished\n'
)


@given(offsets=st.lists(st.integers(0, 120)).map(sorted), newline=st.sampled_from(["\n", "\r\n"]))
def test_events_do_not_depend_on_chunk_boundaries(offsets, newline):
    stream, decoder = STREAM.replace("\n", newline).encode(), SseDecoder()
    chunks = [stream[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)]
    assert [data for chunk in chunks for data in decoder.feed(chunk)] == [b'{"a":\n1}', b"[DONE]"]
