"""What cache managers say to each other: a 4-byte big-endian length and then msgpack, with KV bytes in between.

    listener: Challenge       dialler: Hello       listener: Welcome or TransferRefused
    then, for each transfer:  dialler: TransferRequest   listener: Accepted or TransferRefused
                              sender: the blocks, or a Location at which the receiver reads them
                              receiver: Received   sender: Confirmed

Confirmed says that the sender held the blocks until the receiver had finished, which a one-sided read cannot see.
"""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from engine_adapters.npu_worker.kv.types import MAX_TRANSFER_SECONDS, Layout, TransferError

VERSION = 1
MAX_HANDSHAKE_BYTES = 8 << 10
MAX_FRAME_BYTES = 4 << 20

Index = Annotated[int, Meta(ge=0, lt=1 << 31)]
Digest = Annotated[bytes, Meta(min_length=32, max_length=32)]


class TransferFrame(Struct, tag=True, array_like=True):
    """A message between cache managers. Its fields travel by position, so new ones go last and have defaults."""


class Challenge(TransferFrame):
    """The listener's first frame: its protocol version, and a nonce for the dialler to sign."""

    version: int
    nonce: Digest


class Hello(TransferFrame):
    """The dialler's proof that it has the secret, with its layout and transport."""

    nonce: Digest
    proof: Digest
    layout: Layout
    transport: str


class Welcome(TransferFrame):
    """The listener's proof that it has the secret, with its layout and transport."""

    proof: Digest
    layout: Layout
    transport: str


class TransferRefused(TransferFrame, tag="Refused"):
    """The listener's refusal of a handshake or a transfer."""

    reason: str
    mismatch: bool = False


class TransferRequest(TransferFrame, tag="Request"):
    """Asks to read or write some of a key's blocks, named by their positions in the key's list."""

    key: str
    write: bool
    first: Index
    count: Index
    first_layer: Index | None
    """None for all the key's layers, of which there must then be `layers`."""
    layers: Index
    seconds: Annotated[float, Meta(gt=0, le=MAX_TRANSFER_SECONDS)]
    keep: bool = False


class Accepted(TransferFrame):
    """The listener agrees to the transfer."""


class MooncakeLocation(TransferFrame):
    """Where the receiver can read the sender's blocks with Mooncake."""

    session: str
    addresses: list[Annotated[int, Meta(ge=0)]]
    blocks: list[Index]


class DatadistLocation(TransferFrame):
    """Where the receiver can read the sender's blocks with llm_datadist."""

    cluster_id: Annotated[int, Meta(ge=0)]
    role: str
    ip: str
    port: Annotated[int, Meta(ge=1, le=65535)]
    generation: int
    """Changes whenever the sender has restarted or registered memory, either of which calls for a new link."""
    model_id: Index
    first_layer: Index
    blocks: list[Index]


class Received(TransferFrame):
    """The receiver has all the blocks."""


class Confirmed(TransferFrame):
    """The sender held the blocks until the receiver had finished."""


AnyFrame = (
    Challenge
    | Hello
    | Welcome
    | TransferRefused
    | TransferRequest
    | Accepted
    | MooncakeLocation
    | DatadistLocation
    | Received
    | Confirmed
)
_decoder = msgspec.msgpack.Decoder(AnyFrame)


def encode(frame: TransferFrame) -> bytes:
    body = msgspec.msgpack.encode(frame)
    return len(body).to_bytes(4) + body


def decode(body: bytes | bytearray) -> TransferFrame:
    try:
        frame: TransferFrame = _decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise TransferError(f"the peer sent a bad frame: {error}") from None
    return frame
