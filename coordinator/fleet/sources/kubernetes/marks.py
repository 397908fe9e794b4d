"""What a pod says of itself in `kv-coordinator/...` labels and annotations."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, get_args

from msgspec.structs import asdict, replace

from coordinator.config.errors import quoted, suggestion
from coordinator.config.schema import InstanceConfig, Kubernetes
from coordinator.fleet.sources.kubernetes.pod import Pod
from engine_adapters.discovery.addresses import MAX_RANKS, host_port
from engine_adapters.engines import Engine
from engine_adapters.profile import HandoffKind, Role

PREFIX = "kv-coordinator/"
LEADER_WORKER_SET = "leaderworkerset.sigs.k8s.io/"
STATEFUL_SET_INDEX = "apps.kubernetes.io/pod-index"
MAX_PORTS = 64
MAX_NODES = 1024

_CHOICES = {"role": get_args(Role), "engine": get_args(Engine), "handoff": get_args(HandoffKind)}
_LIMITS = {"dp-size": MAX_RANKS, "block-size": 1 << 20, "bootstrap-port": 65535}
_TEXTS = ("version", "group")
_EVENT_PORTS = {"events-port": "endpoint", "replay-port": "replay_endpoint"}
_PLACE = ("instance", "nodes", "node-index")
_ROLLOUT = ("traffic-share", "labels", "drain-seconds")
_KNOWN = ("port", *_CHOICES, *_LIMITS, *_TEXTS, *_EVENT_PORTS, *_PLACE, *_ROLLOUT)


class BadMark(ValueError):
    """A pod's label or annotation has a value that we cannot use."""


@dataclass(frozen=True)
class PodPosition:
    """A pod's position in an instance that spans several."""

    instance: str
    nodes: int
    index: int = field(compare=False)


def place_of(pod: Pod) -> PodPosition | None:
    marks = pod.marks()
    if PREFIX + "instance" in marks:
        instance, nodes = marks[PREFIX + "instance"].strip(), PREFIX + "nodes"
        index = PREFIX + "node-index"
        index = STATEFUL_SET_INDEX if index not in marks and STATEFUL_SET_INDEX in marks else index
    elif LEADER_WORKER_SET + "name" in marks:
        instance = f"{marks[LEADER_WORKER_SET + 'name']}-{marks.get(LEADER_WORKER_SET + 'group-index', '0')}"
        nodes, index = LEADER_WORKER_SET + "size", LEADER_WORKER_SET + "worker-index"
    else:
        return None
    for key in (nodes, index):
        if key not in marks:
            raise BadMark(f"{key} is missing; every pod of a multi-node instance needs it")
    size = _whole(nodes, marks[nodes], 1, MAX_NODES)
    return PodPosition(instance, size, _whole(index, marks[index], 0, size - 1))


def named_marks(pod: Pod) -> Iterator[tuple[str, str, str]]:
    """Each of our marks as it was written, with its plain name and its value."""
    for mark, written in pod.marks().items():
        if mark.startswith(PREFIX):
            yield mark, mark.removeprefix(PREFIX).lower().replace("_", "-"), written.strip()


def instances_of(pod: Pod, settings: Kubernetes) -> list[InstanceConfig]:
    """One for each HTTP port. A pod cannot name a host, a file or a key: those come from the settings alone."""
    keys: dict[str, Any] = asdict(settings.instance)
    ports = [settings.port]
    for mark, name, text in named_marks(pod):
        key = name.replace("-", "_")
        if name == "port":
            ports = _ports(mark, text)
        elif name in _CHOICES:
            keys[key] = text.lower().replace("-", "_")
            if keys[key] not in _CHOICES[name]:
                raise BadMark(f"{mark}: unknown value {quoted(text)}; {suggestion(text, _CHOICES[name])}")
        elif name in _LIMITS:
            keys[key] = _whole(mark, text, 1, _LIMITS[name])
        elif name in _EVENT_PORTS:
            endpoint = f"tcp://*:{_whole(mark, text, 1, 65535)}"
            keys["kv_events"] = replace(keys["kv_events"], **{_EVENT_PORTS[name]: endpoint})
        elif name in _TEXTS:
            if not (text.isprintable() and 0 < len(text) <= 63):
                raise BadMark(f"{mark}: must be 1 to 63 printable characters")
            keys[key] = text
        elif mark.removeprefix(PREFIX) not in _PLACE and name not in _ROLLOUT:
            raise BadMark(f"unknown label or annotation {quoted(mark)}; {suggestion(name, _KNOWN)}")
    name = f"{pod.name}.{pod.metadata.namespace}"
    return [
        InstanceConfig(url=f"{settings.scheme}://{host_port(pod.status.ip, port)}", id=f"{name}:{port}", **keys)
        for port in ports
    ]


def _whole(mark: str, text: str, least: int, most: int) -> int:
    if not (re.fullmatch(r"\s*\d{1,9}\s*", text, re.ASCII) and least <= int(text) <= most):
        raise BadMark(f"{mark}: expected a whole number from {least} to {most}, not {quoted(text)}")
    return int(text)


def _ports(mark: str, text: str) -> list[int]:
    ports: dict[int, None] = {}
    for part in text.split(","):
        first, dash, last = part.partition("-")
        low = _whole(mark, first, 1, 65535)
        ports |= dict.fromkeys(range(low, _whole(mark, last if dash else first, low, 65535) + 1))
        if len(ports) > MAX_PORTS:
            raise BadMark(f"{mark}: names more than {MAX_PORTS} ports")
    return list(ports)
