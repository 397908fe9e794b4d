import asyncio
import socket

import msgspec
import pytest

from coordinator.channel import Channel, Message
from engine_adapters.reply_fields import error_message


class Note(Message):
    text: str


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
    assert error_message({"error": {"message": "bad \ud800"}}).encode() == b"bad \\ud800"
