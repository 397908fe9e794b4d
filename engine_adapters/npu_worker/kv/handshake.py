"""Each side proves that it holds the shared secret, without sending it, and checks that the other's KV fits its own."""

import hmac
import os
import secrets
from dataclasses import dataclass, field

from engine_adapters.npu_worker.kv.connection import Connection
from engine_adapters.npu_worker.kv.frames import (
    MAX_HANDSHAKE_BYTES,
    VERSION,
    Challenge,
    Hello,
    TransferRefused,
    Welcome,
)
from engine_adapters.npu_worker.kv.settings import SECRET_VARIABLE
from engine_adapters.npu_worker.kv.types import Layout, Mismatch, TransferError

HANDSHAKE_SECONDS = 10.0

_WRONG_SECRET = f"the two workers have different values of {SECRET_VARIABLE}"


@dataclass(frozen=True)
class Identity:
    """A manager's layout, transport and secret, which a handshake checks against the peer's."""

    layout: Layout
    transport: str
    secret: str = field(repr=False)

    def greet(self, connection: Connection) -> None:
        """The dialler's half."""
        challenge = connection.receive(Challenge, MAX_HANDSHAKE_BYTES)
        if challenge.version != VERSION:
            raise Mismatch(f"the transfer protocol is version {VERSION} here and {challenge.version} there")
        nonce = secrets.token_bytes(32)
        connection.send(Hello(nonce, self._proof(b"dial", challenge.nonce, nonce), self.layout, self.transport))
        welcome = connection.receive(Welcome, MAX_HANDSHAKE_BYTES)
        if not hmac.compare_digest(welcome.proof, self._proof(b"listen", challenge.nonce, nonce)):
            raise TransferError(_WRONG_SECRET)
        self._require_same(welcome)

    def admit(self, connection: Connection) -> None:
        """The listener's half."""
        nonce = secrets.token_bytes(32)
        connection.send(Challenge(VERSION, nonce))
        hello = connection.receive(Hello, MAX_HANDSHAKE_BYTES)
        if not hmac.compare_digest(hello.proof, self._proof(b"dial", nonce, hello.nonce)):
            connection.send(TransferRefused(_WRONG_SECRET))
            raise TransferError(_WRONG_SECRET)
        connection.send(Welcome(self._proof(b"listen", nonce, hello.nonce), self.layout, self.transport))
        self._require_same(hello)

    def _proof(self, side: bytes, listener_nonce: bytes, dialler_nonce: bytes) -> bytes:
        # Naming the side stops one half's proof from being reflected as the other's.
        return hmac.digest(os.fsencode(self.secret), side + listener_nonce + dialler_nonce, "sha256")

    def _require_same(self, theirs: Hello | Welcome) -> None:
        if theirs.transport != self.transport:
            raise Mismatch(f"transport is {self.transport!r} here and {theirs.transport!r} there")
        self.layout.require_same(theirs.layout)
