"""What cache managers say to each other: a 4-byte big-endian length and then msgpack, with KV bytes in between.

    listener: Challenge       dialler: Hello       listener: Welcome or Refused
    then, for each transfer:  dialler: Request     listener: Accepted or Refused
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


class Frame(Struct, tag=True, array_like=True):
    """Fields travel by position, so new ones go last and have defaults."""


class Challenge(Frame):
    version: int
    nonce: Digest


class Hello(Frame):
    nonce: Digest
    proof: Digest
    layout: Layout
    transport: str


class Welcome(Frame):
    proof: Digest
    layout: Layout
    transport: str


class Refused(Frame):
    reason: str
    mismatch: bool = False


class Request(Frame):
    """Names positions in the key's list of blocks, never a block."""

    key: str
    write: bool
    first: Index
    count: Index
    first_layer: Index | None
    """None for all the key's layers, of which there must then be `layers`."""
    layers: Index
    seconds: Annotated[float, Meta(gt=0, le=MAX_TRANSFER_SECONDS)]
    keep: bool = False


class Accepted(Frame):
    pass


class MooncakeLocation(Frame):
    session: str
    addresses: list[Annotated[int, Meta(ge=0)]]
    blocks: list[Index]


class DatadistLocation(Frame):
    cluster_id: Annotated[int, Meta(ge=0)]
    role: str
    ip: str
    port: Annotated[int, Meta(ge=1, le=65535)]
    generation: int
    """Changes whenever the sender has restarted or registered memory, either of which calls for a new link."""
    model_id: Index
    first_layer: Index
    blocks: list[Index]


class Received(Frame):
    pass


class Confirmed(Frame):
    pass


AnyFrame = (
    Challenge
    | Hello
    | Welcome
    | Refused
    | Request
    | Accepted
    | MooncakeLocation
    | DatadistLocation
    | Received
    | Confirmed
)
_decoder = msgspec.msgpack.Decoder(AnyFrame)


def encode(frame: Frame) -> bytes:
    body = msgspec.msgpack.encode(frame)
    return len(body).to_bytes(4) + body


def decode(body: bytes | bytearray) -> Frame:
    try:
        frame: Frame = _decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise TransferError(f"the peer sent a bad frame: {error}") from None
    return frame
