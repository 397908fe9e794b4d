"""How two workers agree on a hand-off through `kv_transfer_params`, which any client can write.

So the address in them is signed, and a worker dials only addresses that another worker gave out. And the key under
which KV moves is derived from the prompt on each side, so one prompt's KV can never be cached as another's.
"""

import hmac
import secrets
from array import array
from hashlib import blake2b
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct

from engine_adapters.discovery.addresses import is_loopback
from engine_adapters.npu_worker.core.sequence import Sequence
from engine_adapters.npu_worker.request import InvalidRequest

_Name = Annotated[str, Meta(max_length=255)]


class Rendezvous(Struct, frozen=True, rename=lambda name: f"remote_{name}"):
    """The `kv_transfer_params` with which one worker tells another where a prompt's KV is to be moved."""

    engine_id: _Name
    """The group."""
    host: _Name
    port: Annotated[int, Meta(ge=1, le=65535)]
    request_id: Annotated[str, Meta(max_length=64)]
    cached_tokens: Annotated[int, Meta(ge=0)]
    """What its author already had. In a push, these are not sent."""
    signature: _Name = ""

    @classmethod
    def issue(cls, group: str, host: str, port: int, cached_tokens: int, secret: bytes) -> Self:
        unsigned = cls(group, host, port, secrets.token_hex(16), cached_tokens)
        return msgspec.structs.replace(unsigned, signature=unsigned._sign(secret))

    @classmethod
    def accept(cls, params: dict[str, Any], secret: bytes) -> Self:
        try:
            found = msgspec.convert(params, cls)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"kv_transfer_params were not written by an npu-worker: {error}") from None
        if not hmac.compare_digest(found.signature.encode(), found._sign(secret).encode()):
            raise InvalidRequest("kv_transfer_params were altered, or the workers differ in NPU_WORKER_TRANSFER_KEY")
        if not secret and not is_loopback(found.host):
            raise InvalidRequest("KV moves between machines only if both workers have NPU_WORKER_TRANSFER_KEY")
        return found

    def key(self, sequence: Sequence) -> str:
        digest = blake2b(repr(sequence.salt or "").encode(), digest_size=16)
        digest.update(array("I", sequence.tokens[: sequence.prompt_tokens]))
        return f"{self.request_id}-{digest.hexdigest()}"

    def params(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))

    def _sign(self, secret: bytes) -> str:
        signed = ("rendezvous", self.engine_id, self.host, self.port, self.request_id, self.cached_tokens)
        return hmac.new(secret, msgspec.json.encode(signed), "sha256").hexdigest()
