"""The bodies of Motor's requests and pool streams. Unknown fields are ignored."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from coordinator.conductor.index.layout import DEFAULT_NAMESPACE

Name = Annotated[str, Meta(min_length=1, max_length=1024)]
BlockSize = Annotated[int, Meta(ge=1, le=1 << 24)]
DpRank = Annotated[int, Meta(ge=0, le=1 << 31)]


class MotorError(Exception):
    """A refusal, with the HTTP status that Motor's conductor gives for it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class MotorOptions(Struct, frozen=True):
    """Motor's command-line flags."""

    identity_mode: Literal["legacy", "v1"] = "legacy"
    offload_ttl_seconds: float = 600.0
    pending_ttl_seconds: float = 60.0
    content_ttl_seconds: float = 300.0
    maintenance_interval_seconds: float = 30.0


class Unregistration(Struct):
    """The body of POST /unregister."""

    instance_id: Name
    type: str
    modelname: Name
    block_size: Annotated[int, Meta(ge=0, le=1 << 24)]
    dp_rank: DpRank


class Registration(Unregistration):
    """The body of POST /register: one rank and its event endpoints."""

    store_backend: str | None = None
    medium_endpoints: Annotated[dict[str, str], Meta(max_length=32)] | None = None
    endpoint: str | None = None
    replay_endpoint: str | None = None
    tenant_id: str | None = None

    @property
    def namespace(self) -> str:
        return self.tenant_id or DEFAULT_NAMESPACE

    @property
    def backend(self) -> str:
        return (self.store_backend or "mooncake").lower()


class Adapter(Struct):
    """The base model, or a LoRA adapter by name."""

    kind: Literal["base", "lora"]
    name: Name | None = None

    def __post_init__(self) -> None:
        if (self.kind == "lora") != (self.name is not None):
            raise ValueError("an adapter has a name exactly if its kind is lora")


class CacheIdentity(Struct):
    """The adapter and salt whose cache a query asks about."""

    schema_version: Literal[1]
    adapter: Adapter
    cache_salt: str | None = None


class Query(Struct, kw_only=True):
    """The fields that both kinds of query have."""

    model: str
    block_size: BlockSize
    tenant_id: str | None = None
    cache_identity: Any = None


class TokenQuery(Query, kw_only=True):
    """The body of POST /query."""

    token_ids: list[int]


class HashQuery(Query, kw_only=True):
    """The body of POST /query_by_hash."""

    block_hashes: list[int]


class Block(Struct):
    """One block of a posted event: the engine's hash, and the hash of its tokens."""

    block_hash: int | str
    tokens_hash: int | str


class Event(Struct, kw_only=True):
    """One event, as it is posted to /events or published by a pool."""

    event_id: Any = None
    type: str | None = None
    event_type: str | None = None
    legacy_type: str | None = None
    dp_rank: DpRank | None = None
    medium: str | None = None
    backend_id: str | None = None
    model_name: str | None = None
    tenant_id: str | None = None
    parent_hash: Any = None
    parent_block_hash: Any = None
    block_hashes: list[Any] | None = None
    seq_hashes: list[Any] | None = None
    token_ids: list[int] | None = None
    blocks: list[Block] | None = None
    block_size: Annotated[int, Meta(ge=0, le=1 << 24)] | None = None
    data: dict[str, Any] | str | None = None

    @property
    def kind(self) -> Literal["stored", "removed", "cleared"] | None:
        name = (self.type or self.event_type or self.legacy_type or "").lower()
        if "remov" in name:
            return "removed"
        if "clear" in name:
            return "cleared"
        return "stored" if "stor" in name or self.blocks or self.token_ids else None


class EventPost(Struct):
    """The body of POST /events."""

    instance_id: Name
    events: list[Event] = []
    model_name: Name | None = None
    tenant_id: str | None = None
    block_size: BlockSize | None = None
    shutdown: bool = False

    def __post_init__(self) -> None:
        if any(event.event_id is None for event in self.events):
            raise ValueError("every event needs an event_id")
