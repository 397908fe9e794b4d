"""What a run is asked and what it found. A folder holds one JSON file a run, so results add up across commands."""

import re
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec import Struct

from coordinator.simulate.summary import Summary

CPU_BOUND_SHARE = 0.85
CPU_BOUND_LAG_SECONDS = 0.02
MIN_EVENTS_APPLIED_SHARE = 0.99


class Plan(Struct, frozen=True, omit_defaults=True):
    """One router on one workload."""

    workload: str
    router: str
    speed: float
    seed: int = 0
    limit: int | None = None
    chats: str | None = None
    """One of `chats.CASES`, to send the trace as chats and not as completions."""

    @property
    def file_name(self) -> str:
        """Running the same plan again replaces its result."""
        words = re.sub(r"[^\w-]+", "-", f"{self.workload} {self.router.split()[0]}")
        return f"{words}-{sha256(msgspec.json.encode(self)).hexdigest()[:8]}.json"


class Run(Struct, frozen=True, kw_only=True):
    """A plan's figures, and the signs by which to trust them."""

    plan: Plan
    summary: Summary
    flags: str = ""
    turns_per_minute: float | None = None
    refusals: int = 0
    overloaded: bool = False
    """It was cut off after `summary.requests` requests."""
    pooled_share: float | None = None
    engine_requests_each: float = 1.0
    """What the engines served for each of the clients' requests. Slices take it above 1."""
    events_applied_share: float | None = None
    """For Dynamo: of the KV events that its router received."""
    machine_cpu_share: float = 0.0
    cpu_seconds: dict[str, float] = {}
    send_lag_p99_seconds: float = 0.0

    def doubts(self) -> list[str]:
        found = []
        if self.machine_cpu_share > CPU_BOUND_SHARE or self.send_lag_p99_seconds > CPU_BOUND_LAG_SECONDS:
            lag_ms = 1000 * self.send_lag_p99_seconds
            found.append(f"CPU-bound ({self.machine_cpu_share:.0%} busy, sends {lag_ms:.0f} ms late)")
        if self.events_applied_share is not None and self.events_applied_share < MIN_EVENTS_APPLIED_SHARE:
            found.append(f"applied only {self.events_applied_share:.1%} of its KV events")
        return found


def save(run: Run, folder: Path) -> None:
    (folder / run.plan.file_name).write_bytes(msgspec.json.format(msgspec.json.encode(run)) + b"\n")


def load(folder: Path) -> list[Run]:
    return [msgspec.json.decode(path.read_bytes(), type=Run) for path in sorted(folder.glob("*.json"))]
