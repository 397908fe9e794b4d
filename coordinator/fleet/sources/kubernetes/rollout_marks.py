"""What a pod says of its part in a rollout: its traffic share, its labels, and how long it takes to drain."""

import math
import re
from collections.abc import Iterator, Sequence
from datetime import datetime

from msgspec.structs import replace

from coordinator.config.canaries import labels_fault
from coordinator.config.errors import quoted
from coordinator.config.schema import InstanceConfig
from coordinator.fleet.sources.kubernetes.marks import BadMark, named_marks
from coordinator.fleet.sources.kubernetes.pod import Pod

DRAIN_SHARE = 0.5
"""Of the time that a deleted pod's engine runs on. The rest is for the requests that are open when the drain ends."""


def with_rollout_marks(pod: Pod, instances: Sequence[InstanceConfig]) -> list[InstanceConfig]:
    """Raises BadMark. A pod with several ports divides its share between them."""
    share, labels = None, {}
    for mark, name, text in named_marks(pod):
        if name == "traffic-share":
            share = _number(mark, text, 1.0) / len(instances)
        elif name == "labels":
            labels = _labels(mark, text)
        elif name == "drain-seconds":
            _number(mark, text, math.inf)
    return [replace(each, traffic_share=share, labels=each.labels | labels) for each in instances]


def drain_ends(pod: Pod) -> float | None:
    """The Unix time by which a pod that is being deleted should have no conversations. None if it cannot take any."""
    deleted_at, grace_seconds = pod.metadata.deletion_timestamp, pod.metadata.deletion_grace_period_seconds
    if deleted_at is None or not grace_seconds or pod.has_ended:
        return None
    written = [(mark, text) for mark, name, text in named_marks(pod) if name == "drain-seconds"]
    try:
        # The timestamp is that of the end of the grace period.
        began = datetime.fromisoformat(deleted_at).timestamp() - grace_seconds
        usual_seconds = DRAIN_SHARE * min([grace_seconds, *_pre_stop_seconds(pod)])
        seconds = _number(*written[-1], math.inf) if written else usual_seconds
    except ValueError:
        return None
    return began + min(seconds, grace_seconds) if seconds else None


def _pre_stop_seconds(pod: Pod) -> Iterator[int]:
    """How long each container sleeps before it is sent SIGTERM, as far as its hook shows."""
    for hook in (container.lifecycle.pre_stop for container in pod.spec.containers):
        if hook.sleep is not None:
            yield hook.sleep.seconds
        elif found := re.search(r"\bsleep (\d{1,9})s?\s*$", " ".join(hook.exec.command), re.ASCII):
            yield int(found[1])


def _number(mark: str, text: str, most: float) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not (math.isfinite(value) and 0 <= value <= most):
        limits = "of 0 or more" if most == math.inf else f"from 0 to {most:g}"
        raise BadMark(f"{mark}: expected a number {limits}, not {quoted(text)}")
    return value


def _labels(mark: str, text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in text.split(",") if part.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise BadMark(f'{mark}: expected pairs such as "release=canary,team=a", not {quoted(text)}')
    labels = {name.strip(): value.strip() for name, _, value in pairs}
    if fault := labels_fault(labels):
        raise BadMark(f"{mark}: {fault}")
    return labels
