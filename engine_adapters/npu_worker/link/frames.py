"""What travels on the link. Each WebSocket message is a msgpack list of frames.

The worker sends Register and gets Registered or Refused. From then on the coordinator opens a stream for each
connection to one of the ports that stand for the worker, and the worker joins that stream to its own HTTP server or to
a rank's event or replay socket.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

VERSION = 1
PATH = "/link"
MAX_MESSAGE_BYTES = 4 << 20
MAX_RANKS = 256
REGISTER_SECONDS = 10.0
API_KEY_PATTERN = r"\A[ -~]{1,1024}\Z"

Send = Callable[[bytes], Awaitable[None]]
Receive = Callable[[], Awaitable[bytes | str]]
Service = Literal["http", "events", "replay"]
Index = Annotated[int, Meta(ge=0)]


class LinkError(ValueError):
    """A link that cannot be made or cannot go on. The message is one line."""


class Frame(Struct, tag=True, array_like=True):
    """A message on the link. Its fields travel by position, so new ones go last and have defaults."""


class Register(Frame):
    """Introduces the worker. It names no address, because the coordinator reaches the worker through the link."""

    version: int
    name: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,99}\Z")]
    event_ranks: Annotated[int, Meta(ge=0, le=MAX_RANKS)]
    """0 if the worker publishes no events."""
    replay: bool
    api_key: Annotated[str, Meta(pattern=API_KEY_PATTERN)] | None = None
    """What the worker's HTTP API asks of its callers."""


class Registered(Frame):
    """The coordinator accepts the worker, under this instance id."""

    instance: str


class Refused(Frame):
    """The coordinator refuses the worker's registration."""

    reason: str


class Open(Frame):
    """Opens a stream to the worker's HTTP server, or to a rank's event or replay socket."""

    stream: Index
    service: Service
    rank: Index = 0


class Data(Frame):
    """The next bytes of a stream."""

    stream: Index
    data: bytes


class Credit(Frame):
    """Lets the other end send this many more bytes on a stream."""

    stream: Index
    size_bytes: Index


class Close(Frame):
    """Ends a stream: the coordinator's aborts the request, and the worker's in mid-reply is an error."""

    stream: Index


class Heartbeat(Frame):
    """Shows that the sender is alive."""


class Drain(Frame):
    """Asks for no new requests. The coordinator closes the link once the open ones have finished."""


_decoder = msgspec.msgpack.Decoder(
    list[Register | Registered | Refused | Open | Data | Credit | Close | Heartbeat | Drain]
)


def encode(frames: Sequence[Frame]) -> bytes:
    return msgspec.msgpack.encode(frames)


def decode(message: bytes | str) -> Sequence[Frame]:
    if isinstance(message, str) or len(message) > MAX_MESSAGE_BYTES:
        raise LinkError(f"link messages are binary and at most {MAX_MESSAGE_BYTES} bytes")
    try:
        return _decoder.decode(message)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise LinkError(f"bad link message: {error}") from None
