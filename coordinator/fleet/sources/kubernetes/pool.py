"""The parts of an InferencePool that discovery reads: which pods belong to it, and on which ports they serve."""

from msgspec import Struct
from msgspec.structs import replace

from coordinator.config.errors import quoted, suggestion
from coordinator.fleet.sources.kubernetes.marks import PREFIX
from coordinator.fleet.sources.kubernetes.pod import Metadata, Pod

GROUP, VERSION, PLURAL = "inference.networking.k8s.io", "v1", "inferencepools"


class PoolError(Exception):
    """A model's pool is missing, or cannot be used."""


class PoolSelector(Struct, frozen=True, rename="camel"):
    """The labels that all of a pool's pods have."""

    match_labels: dict[str, str] = {}


class TargetPort(Struct, frozen=True):
    """A port on which each of a pool's pods serves."""

    number: int


class PoolSpec(Struct, frozen=True, rename="camel"):
    """The fields that we read from a pool's spec."""

    selector: PoolSelector = PoolSelector()
    target_ports: tuple[TargetPort, ...] = ()

    @property
    def label_selector(self) -> str:
        return ",".join(f"{name}={value}" for name, value in sorted(self.selector.match_labels.items()))

    def with_ports(self, pod: Pod) -> Pod:
        """A gateway reaches a pod only on the pool's ports, so these replace any that the pod names."""
        ports = {PREFIX + "port": ",".join(str(port.number) for port in self.target_ports)}
        return replace(pod, metadata=replace(pod.metadata, annotations=pod.metadata.annotations | ports))


class InferencePool(Struct, frozen=True):
    """A pool as the API server sends it, cut down to the fields that we read."""

    metadata: Metadata
    spec: PoolSpec = PoolSpec()


class PoolList(Struct, frozen=True):
    """All the pools of one namespace."""

    metadata: Metadata
    items: list[InferencePool] | None = None

    def spec_of(self, name: str, namespace: str) -> PoolSpec:
        """Raises PoolError."""
        specs = {pool.metadata.name: pool.spec for pool in self.items or ()}
        if name not in specs:
            advice = suggestion(name, specs) if specs else "it has none"
            raise PoolError(f"there is no InferencePool {quoted(name)} in namespace {namespace}; {advice}")
        if not (specs[name].label_selector and specs[name].target_ports):
            raise PoolError(f"InferencePool {quoted(name)} needs spec.selector.matchLabels and spec.targetPorts")
        return specs[name]
