"""What was seen of one instance."""

from dataclasses import dataclass, field

from coordinator.config.schema import InstanceConfig
from coordinator.core.fleet import Instance, Rank, RankId
from coordinator.fleet.token_check import TokenVerdict
from coordinator.ipc.conductor import StreamStatus
from coordinator.ipc.front_end import Probed
from engine_adapters.discovery.facts import EngineFacts


@dataclass
class Trial:
    """A new prompt, sent twice to one rank."""

    rank: Rank
    body: bytes
    partner: RankId | None = None
    """The other half of a hand-off."""
    first: Probed | None = None
    predicted_tokens: int = 0
    """What the index promised, on any rank of the instance, before the repeat."""
    repeat: Probed | None = None
    holders: set[int] = field(default_factory=set)
    """The ranks whose events announced the prompt."""
    stream: StreamStatus | None = None
    new_blocks: int = 0
    """Announced on this rank's stream during the trial, for whatever prompt."""

    @property
    def error(self) -> str | None:
        return next((sent.error for sent in (self.first, self.repeat) if sent and sent.error), None)

    @property
    def reported_tokens(self) -> int | None:
        return self.repeat.cached_tokens if self.repeat else None


@dataclass
class SliceTrial:
    """The start of a new prompt sent to one rank as ids, and then the whole prompt as text."""

    dp_rank: int
    block_size: int
    slice_tokens: int
    sent_slice: Probed
    sent_whole: Probed | None = None


@dataclass
class Evidence:
    """What the doctor knows of one instance after probing it."""

    instance: Instance
    settings: InstanceConfig
    facts: EngineFacts
    tokens: TokenVerdict
    trials: list[Trial]
    """Empty for half of a hand-off that has no other half."""
    slice_trial: SliceTrial | None = None
    slicing_is_on: bool = True
