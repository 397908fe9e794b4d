"""MindIE-Motor's instance events, and the instances of ours that they stand for."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from coordinator.config.errors import quoted
from coordinator.config.schema import InstanceConfig, InstanceSettings, RankRange
from engine_adapters.discovery.addresses import MAX_RANKS, Endpoint, host_port
from engine_adapters.profile import Role

SOURCE = "motor"

Port = Annotated[int, Meta(ge=1, le=65535)]

_ROLES: dict[str, Role] = {"prefill": "prefill", "decode": "decode", "union": "mixed", "both": "mixed"}


class MotorEndpoint(Struct):
    """One HTTP address of an instance, as Motor's controller describes it."""

    id: Annotated[int, Meta(ge=0, lt=MAX_RANKS)] = 0
    address: str | None = None
    ip: str | None = None
    business_port: int | str | None = None
    bootstrap_port: Port | None = None
    kv_events_port: Port | None = None
    kv_replay_port: Port | None = None
    headless: bool = False


class MotorInstance(Struct):
    """An instance as Motor's controller describes it."""

    id: Annotated[int, Meta(ge=0)]
    role: str = "union"
    endpoints: list[MotorEndpoint] | dict[str, dict[str, MotorEndpoint]] = []
    """A list; or, as Motor's controller sends them, by pod address and then by id."""

    @property
    def prefix(self) -> str:
        """What the ids of our instances for it start with."""
        return f"{SOURCE}-{self.id}-"


class Refresh(Struct):
    """A change to the fleet, sent by Motor's controller."""

    event: Literal["set", "add", "del", "pause", "resume"]
    instances: list[MotorInstance] = []


def instances_of(instance: MotorInstance, settings: InstanceSettings) -> Iterator[InstanceConfig]:
    """Each of Motor's endpoints is an HTTP address, and so one instance of ours. Raises ValueError."""
    if instance.role.lower() == "encode":
        return
    if (role := _ROLES.get(instance.role.lower())) is None:
        raise ValueError(f"instance {instance.id}: the role {quoted(instance.role)} is not prefill, decode or union")
    endpoints = instance.endpoints
    if isinstance(endpoints, dict):
        endpoints = [endpoint for pod in endpoints.values() for endpoint in pod.values()]
    endpoints = [endpoint for endpoint in endpoints if not endpoint.headless]
    for endpoint in endpoints:
        events = settings.kv_events
        for key, port in (("endpoint", endpoint.kv_events_port), ("replay_endpoint", endpoint.kv_replay_port)):
            if port is not None:
                events = replace(events, **{key: str(Endpoint("*", port - endpoint.id))})
        config = replace(
            InstanceConfig(**asdict(settings), url=_url(instance, endpoint), id=f"{instance.prefix}{endpoint.id}"),
            role=role,
            kv_events=events,
            bootstrap_port=endpoint.bootstrap_port or settings.bootstrap_port,
        )
        if len(endpoints) > 1:
            # An instance with several endpoints has one for each rank, and the endpoint's id is the rank.
            own_rank = RankRange(first=endpoint.id, last=endpoint.id, first_pin=0)
            config = replace(config, dp_size=1, kv_events=replace(events, ranks=(own_rank,)))
        yield config


def _url(instance: MotorInstance, endpoint: MotorEndpoint) -> str:
    if endpoint.address:
        return endpoint.address if "://" in endpoint.address else f"http://{endpoint.address}"
    if endpoint.ip and endpoint.business_port:
        return f"http://{host_port(endpoint.ip.strip('[]'), endpoint.business_port)}"
    raise ValueError(f"instance {instance.id}: endpoint {endpoint.id} has no address")
