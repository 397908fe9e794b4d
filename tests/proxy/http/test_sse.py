import itertools
import random

import pytest

from coordinator.proxy.http import sse

EVENTS = ['data: {"text":"潮"}\n\n'.encode(), b": alive\r\n\r\n", b'event: x\ndata: {"a":\ndata: 1}\n\n', sse.DONE]
STREAM = b"".join(EVENTS)
BOUNDARIES = {0, *itertools.accumulate(map(len, EVENTS))}


def test_only_whole_events_come_out_wherever_the_stream_is_cut():
    for first, second in itertools.combinations(range(len(STREAM) + 1), 2):
        splitter, seen = sse.EventSplitter(), b""
        for start, end in ((0, first), (first, second), (second, len(STREAM))):
            seen += splitter.feed(STREAM[start:end])
            assert seen == STREAM[: max(boundary for boundary in BOUNDARIES if boundary <= end)]


def test_random_bytes_are_neither_lost_nor_fatal():
    rng = random.Random(1)
    words = [b"\n", b"\r", b"\n\n", b"data:", b"{", b"}", b'"', b"\xff", b"[", b" "]
    for _ in range(2000):
        pieces = [b"".join(rng.choices(words, k=rng.randrange(6))) for _ in range(5)]
        splitter = sse.EventSplitter()
        events = b"".join(map(splitter.feed, pieces))
        assert events + splitter.partial == b"".join(pieces)
        assert b"\n\n" not in splitter.partial
        assert b"".join(sse.each_event(events)) == events
        assert all(isinstance(sse.payload(event), dict) for event in sse.each_event(events))


def test_payloads():
    assert [sse.payload(event) for event in sse.each_event(STREAM)] == [{"text": "潮"}, {}, {"a": 1}, {}]


def test_an_endless_event_is_refused(monkeypatch):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 100)
    with pytest.raises(sse.EventTooLarge):
        sse.EventSplitter().feed(b"data: " + b"x" * 100)


def test_each_byte_is_scanned_a_bounded_number_of_times_however_it_is_cut(monkeypatch):
    scanned, boundaries = [], sse._boundaries
    monkeypatch.setattr(sse, "_boundaries", lambda data, at: scanned.append(len(data) - at) or boundaries(data, at))
    rng = random.Random(2)
    for words in ([b"x"], [b"\n", b"x" * 9], [b"\r", b"\nx"], [b"\r\n", b"data:"]):
        splitter, pieces = sse.EventSplitter(), rng.choices(words, k=3000)
        scanned.clear()
        for piece in pieces:
            splitter.feed(piece)
        assert 0 < sum(scanned) <= sum(len(piece) + 2 for piece in pieces)
