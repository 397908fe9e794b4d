"""The link to a conductor. It shares the HTTP port: a client writes MAGIC, then frames, the first being Hello."""

from typing import Literal

import msgspec
from msgspec import Struct

from coordinator.config.schema import Scheduling
from coordinator.core.allowances import Claim, Verdict
from coordinator.core.content import WrongRendering
from coordinator.core.demand import PromptDemand
from coordinator.core.fleet import EngineLoad, Instance, RankId
from coordinator.core.overrides import Override
from coordinator.core.placement import (
    Outcome,
    Placement,
    PlacementRequest,
    RankLoad,
    Refusal,
    Slice,
    SliceStatus,
    TeamQueue,
    WorkingSet,
)
from coordinator.ipc.channel import Call, Message, Reply

MAGIC = b"\x00KVC1"


class Hello(Call):
    """A client's first message, which carries its key."""

    api_key: str | None = None
    front_end: bool = False
    """Front ends are sent Layouts and each other's notices."""


class Welcome(Reply):
    """The answer to Hello, with an error if the key was refused."""

    error: str | None = None


class Ping(Call):
    """Asks for a Done, which shows that the conductor has read every earlier message."""


class Done(Reply):
    """The answer to a call that returns nothing."""

    error: str | None = None


# Front ends. A ticket names one attempt on one link, and a closed link releases all its tickets.


class Place(Message):
    """Asks for a rank for one attempt; answered by Placed or Refused."""

    ticket: int
    demand: PlacementRequest


class Placed(Message):
    """The rank that was chosen and reserved for an attempt."""

    ticket: int
    placement: Placement


class Refused(Message):
    """No rank will be given to this attempt."""

    ticket: int
    refusal: Refusal


class SendSlice(Message):
    """Comes only for a sliceable request, any number of times before its answer. Each is answered by SliceDone."""

    ticket: int
    slice: Slice


class SliceDone(Message):
    """It can come after Placed, since the next send does not always wait for a slice. Release stands for any left."""

    ticket: int
    slice: Slice
    outcome: Outcome


class PrefillDone(Message):
    """The first token came, or the prefill leg answered."""

    ticket: int


class Release(Message):
    """The attempt is over, or is no longer wanted if it was still queued. Unknown tickets are ignored."""

    ticket: int
    outcome: Outcome


class Announce(Message):
    """An open attempt that this conductor did not place. Repeating it changes nothing."""

    ticket: int
    demand: PlacementRequest
    placement: Placement
    prefilled: bool


class Layouts(Message):
    """By model, the (dialect, block size) pairs in use. Sent after Welcome and whenever they change."""

    models: dict[str, list[tuple[str, int]]]
    serving: dict[str, list[RankId]] = msgspec.field(default_factory=dict)
    """By model, the ranks in service, which with several supervisors may be more than one front end can use."""
    admits_claims: bool = False
    """Whether it knows Admit. An older conductor would close the link."""


class Explain(Call):
    """Asks where a request would go, without reserving anything."""

    demand: PlacementRequest


class Explained(Reply):
    """The answer to Explain, with no placement if no rank could take the request."""

    placement: Placement | None


class ResponseHeld(Message):
    """A notice, passed on to the other front ends: this rank stores that /v1/responses id."""

    response_id: str
    rank: RankId
    tenant: str | None = None
    """Only requests of this tenant may use it."""


class KeyUsed(Message):
    """A notice: a request was admitted under the rate limit of the API key of this name."""

    name: str
    requests: int = 1


class Admit(Call):
    """Asks whether a request is within its team's limits. If so it counts against them until Settle."""

    ticket: int
    claim: Claim


class Admitted(Reply):
    """The answer to Admit."""

    verdict: Verdict


class Settle(Message):
    """An admitted request has ended, and has used this many tokens in all."""

    ticket: int
    tokens: int


class HeldClaims(Message):
    """For a conductor that takes over: the open claims by ticket, and by team its limit and the tokens spent."""

    claims: dict[int, Claim]
    spending: dict[str, tuple[int, float]]


# Supervisors


class SetFleet(Message):
    """All that one supervisor knows. The conductor serves the union of its supervisors' fleets."""

    instances: list[Instance]
    scheduling: Scheduling
    replica: str | None = None
    """The supervisor's name. One of the first release has none, and is sent no Agreement."""
    overrides: list[Override] = msgspec.field(default_factory=list)


class SettingConflict(Struct, frozen=True):
    """A setting that differs between the replicas of one conductor."""

    setting: str
    values: dict[str, str]
    """By replica."""
    in_force: str | None = None
    """For a setting of the scheduler, the value that the conductor uses."""

    def describe(self) -> str:
        values = ", ".join(f"{value} on {replica}" for replica, value in self.values.items())
        return f"replicas differ on {self.setting}: {values}" + (f"; {self.in_force} is in force" * bool(self.in_force))


class Agreement(Message):
    """What a conductor's supervisors have in common, and where they differ. Sent to them whenever it changes."""

    replicas: list[str]
    overrides: list[Override]
    conflicts: list[SettingConflict]


class ReportLoad(Message):
    """The load that engines report for their own ranks."""

    loads: list[EngineLoad]


class Resync(Call):
    """Drop a rank's blocks and rebuild them from its replay buffer. Answered by Done."""

    rank: RankId
    replay: bool = True
    """False if the rank is known to have nothing cached."""


class GetStatus(Call):
    """Asks for the state of every rank."""


StreamState = Literal["off", "connecting", "replaying", "live", "silent"]
"""`off`: no event source is known. `silent`: it has served prompts that should have produced events, and none came."""


class StreamStatus(Struct, kw_only=True):
    """The state of one rank's stream of KV events, and how many blocks the index holds for it."""

    state: StreamState
    endpoint: str | None = None
    connected: bool = False
    replay_works: bool | None = None
    block_size: int = 0
    blocks: dict[str, int] = {}
    """By tier: npu, cpu, disk."""
    events: dict[str, int] = {}
    """Totals of blocks stored, removed, unplaced and anchored, and of events that cleared or were garbled."""
    gaps: int = 0
    restarts: int = 0
    drift_blocks: int = 0
    last_event_age_seconds: float | None = None
    approximate: bool = False
    """Its matches come from our own placements."""
    problem: str | None = None
    """Why the last attempt to connect failed."""


class RankStatus(Struct, kw_only=True):
    """One rank as the conductor sees it."""

    instance: str
    dp_rank: int
    model: str
    stream: StreamStatus
    load: RankLoad


class Status(Reply):
    """The answer to GetStatus."""

    ranks: list[RankStatus]
    queue_length: int = 0
    shadow: dict[str, float] = msgspec.field(default_factory=dict)
    """Totals of the shadow policy, as `Scheduler.shadow_totals` gives them."""
    working_sets: list[WorkingSet] = msgspec.field(default_factory=list)
    slices: list[SliceStatus] = msgspec.field(default_factory=list)
    teams: list[TeamQueue] = msgspec.field(default_factory=list)
    """Those with a request queued or running."""
    wrong_renderings: list[WrongRendering] = msgspec.field(default_factory=list)
    demands: list[PromptDemand] | None = None
    """None from a conductor of the first release."""


Notice = ResponseHeld | KeyUsed
ToConductor = (
    Hello
    | Ping
    | Place
    | SliceDone
    | PrefillDone
    | Release
    | Announce
    | Explain
    | Admit
    | Settle
    | HeldClaims
    | Notice
    | SetFleet
    | ReportLoad
    | Resync
    | GetStatus
)
FromConductor = (
    Welcome | Admitted | Done | Placed | Refused | SendSlice | Layouts | Explained | Notice | Status | Agreement
)

to_conductor = msgspec.msgpack.Decoder(ToConductor)
from_conductor = msgspec.msgpack.Decoder(FromConductor)
