"""The parts of a pod that discovery reads, decoded straight from the API server's JSON."""

from msgspec import Struct, field


class Metadata(Struct, frozen=True, rename="camel"):
    """The fields that we read from the metadata of a pod or of a list of pods."""

    name: str = ""
    namespace: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    next_page: str = field(default="", name="continue")
    deletion_grace_period_seconds: int | None = None


class Condition(Struct, frozen=True):
    """One of a pod's conditions, such as Ready."""

    type: str
    status: str


class PodStatus(Struct, frozen=True):
    """The fields that we read from a pod's status."""

    phase: str = ""
    ip: str = field(default="", name="podIP")
    conditions: tuple[Condition, ...] = ()


class Sleep(Struct, frozen=True):
    """A hook that only waits."""

    seconds: int = 0


class Command(Struct, frozen=True):
    """A hook that runs a program."""

    command: tuple[str, ...] = ()


class Hook(Struct, frozen=True):
    """What is done before a container is sent SIGTERM."""

    sleep: Sleep | None = None
    exec: Command = Command()


class Lifecycle(Struct, frozen=True, rename="camel"):
    """A container's hooks."""

    pre_stop: Hook = Hook()


class Container(Struct, frozen=True):
    """The field that we read from a container."""

    lifecycle: Lifecycle = Lifecycle()


class PodSpec(Struct, frozen=True):
    """The field that we read from a pod's spec."""

    containers: tuple[Container, ...] = ()


class Pod(Struct, frozen=True):
    """A pod as the API server sends it, cut down to the fields that we read."""

    metadata: Metadata
    status: PodStatus = PodStatus()
    spec: PodSpec = PodSpec()

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def is_leaving(self) -> bool:
        return self.metadata.deletion_timestamp is not None or self.has_ended

    @property
    def has_ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def is_ready(self) -> bool:
        return bool(self.status.ip) and Condition("Ready", "True") in self.status.conditions

    def marks(self) -> dict[str, str]:
        """Labels and annotations together. An annotation wins."""
        return self.metadata.labels | self.metadata.annotations


class PodList(Struct, frozen=True):
    """One page of a list of pods."""

    metadata: Metadata
    items: list[Pod] | None = None
