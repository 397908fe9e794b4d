"""The values that the cache manager takes and returns."""

from typing import Literal, NamedTuple

from msgspec import Struct

from engine_adapters.discovery.addresses import host_port

Outcome = Literal["pulled", "filled", "failed", "removed", "expired"]
"""How a key ended."""

MAX_TRANSFER_SECONDS = 3600.0


class TransferError(Exception):
    """The blocks did not move. What the destination holds is undefined, so it must be recomputed."""


class Mismatch(TransferError):
    """The two sides hold KV that is not interchangeable. Trying again cannot help."""


class Layout(Struct, frozen=True):
    """What two caches must share to exchange blocks. The layer count is left out, as pipeline splits may differ."""

    model: str
    dtype: str
    block_size: int
    kv_heads: int
    head_dim: int

    def require_same(self, theirs: "Layout") -> None:
        differences = [
            f"{name.replace('_', ' ')} is {getattr(self, name)!r} here and {getattr(theirs, name)!r} there"
            for name in self.__struct_fields__
            if getattr(self, name) != getattr(theirs, name)
        ]
        if differences:
            raise Mismatch("; ".join(differences))


class Peer(NamedTuple):
    """The address of another cache manager."""

    host: str
    port: int

    def __str__(self) -> str:
        return host_port(self.host, self.port)


class Usage(NamedTuple):
    """How many caches, keys and running transfers a manager has."""

    caches: int
    keys: int
    transfers: int
