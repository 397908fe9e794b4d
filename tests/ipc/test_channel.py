import asyncio
import itertools
import socket

import msgspec
import pytest

from coordinator.ipc.channel import Channel, FrameError, FrameReader, Message
from engine_adapters.apis import error_events


class Note(Message):
    text: str


def test_frames_come_out_whole_wherever_the_stream_is_cut():
    frames = [b"one", b"", b"\0\0\0\1x", b"last"]
    stream = b"".join(len(frame).to_bytes(4) + frame for frame in frames)
    ends = list(itertools.accumulate(4 + len(frame) for frame in frames))
    for cuts in itertools.combinations_with_replacement(range(len(stream) + 1), 3):
        reader, seen = FrameReader(), []
        for start, end in itertools.pairwise([0, *cuts, len(stream)]):
            seen += reader.feed(stream[start:end])
            assert seen == frames[: sum(each <= end for each in ends)]


@pytest.mark.parametrize("cut", range(4))
def test_a_frame_over_the_limit_is_refused_on_its_length_alone(cut):
    reader, length = FrameReader(max_frame_bytes=9), (10).to_bytes(4)
    assert not list(reader.feed(length[:cut]))
    with pytest.raises(FrameError, match="10 bytes"):
        list(reader.feed(length[cut:]))


async def test_a_message_that_cannot_be_encoded_does_not_spoil_the_others():
    loop, heard = asyncio.get_running_loop(), asyncio.Queue()
    ours = Channel(msgspec.msgpack.Decoder(Note), heard.put_nowait)
    theirs = Channel(msgspec.msgpack.Decoder(Note), heard.put_nowait, lambda: heard.put_nowait(None))
    for channel, end in zip((ours, theirs), socket.socketpair(), strict=True):
        await loop.create_connection(lambda channel=channel: channel, sock=end)
    ours.send(Note("before"))
    with pytest.raises(UnicodeEncodeError):
        ours.send(Note("\ud800"))
    ours.send(Note("after"))
    ours.close()
    assert [await heard.get() for _ in range(2)] == [Note("before"), Note("after")]


def test_an_engines_error_message_can_always_be_sent_on():
    assert error_events.message({"error": {"message": "bad \ud800"}}).encode() == b"bad \\ud800"
