"""What the ranks of one instance have in common, as configured and then as their events show it."""

import logging
from dataclasses import dataclass

from msgspec.structs import replace

from engine_adapters.events import Stored
from engine_adapters.profile import UNNAMED_ADAPTER, EventTraits

log = logging.getLogger(__name__)

DEFAULT_NAMESPACE = "default"
EVENTS_TO_SETTLE = 3
"""A block size is settled by this many stores, and it then takes as many in a row to change it."""
MAX_TIER_BLOCKS = 1 << 22
_CAPACITY_MARGIN = 1.5
_HYBRID_CAPACITY_MARGIN = 16
"""A hybrid model's capacity is shared between its groups, and the indexed one can take the others' part."""
_MIN_LIMIT_BLOCKS = 64
_MAX_WARNINGS = 8


@dataclass(slots=True)
class BlockLayout:
    """An instance's model, block size and event traits, which all its ranks share."""

    instance: str
    model: str
    configured_block_size: int
    namespace: str = DEFAULT_NAMESPACE
    traits: EventTraits = EventTraits()  # noqa: RUF009 (it is frozen)
    hybrid: bool = False
    block_size: int = 0
    confirmations: int = 0
    """How many stores of this block size have come since the engine last started, up to EVENTS_TO_SETTLE."""
    capacity_tokens: int | None = None
    _overruled: tuple[int, int] = (0, 0)
    _warnings: int = 0

    def __post_init__(self) -> None:
        self.block_size = self.configured_block_size

    @property
    def confirmed(self) -> bool:
        return self.confirmations > 0

    def max_device_blocks(self) -> int:
        """More than a rank can really hold. An index that passes it has missed removals."""
        if not self.capacity_tokens:
            return MAX_TIER_BLOCKS
        # With context parallelism the capacity is counted in the configured blocks, and the events' are larger.
        blocks = self.capacity_tokens // max(1, min(self.block_size, self.configured_block_size))
        margin = _HYBRID_CAPACITY_MARGIN if self.hybrid else _CAPACITY_MARGIN
        return min(max(int(min(blocks, MAX_TIER_BLOCKS) * margin), _MIN_LIMIT_BLOCKS), MAX_TIER_BLOCKS)

    def stores_to_adopt(self, block_size: int) -> int:
        """How many stores in a row it takes to change to that size. Going back to the configured one is easier."""
        if block_size == self.configured_block_size or not self.confirmed:
            return max(1, self.confirmations)
        return EVENTS_TO_SETTLE

    def configure(self, block_size: int) -> None:
        self.configured_block_size = block_size
        if not self.confirmed and self._overruled != (block_size, self.block_size):
            self.block_size = block_size

    def unconfirm(self) -> None:
        self.confirmations = 0
        self.configure(self.configured_block_size)

    def adopt(self, block_size: int) -> None:
        self.block_size, self.confirmations = block_size, 1
        sizes = (self.configured_block_size, block_size)
        if sizes[0] != sizes[1] and sizes != self._overruled:
            self._overruled = sizes
            self._warnings += 1
            if self._warnings <= _MAX_WARNINGS:
                log.warning(
                    "%s: the block size is set to %d but its events say %d; going by the events", self.instance, *sizes
                )

    def learn_traits(self, event: Stored) -> bool:
        """Notes that events show salts or adapters, whatever the version implied. Returns whether that is news."""
        before = self.traits
        if event.salt is not None and not before.shows_salt:
            self.traits = replace(self.traits, shows_salt=True)
        if event.adapter not in (None, UNNAMED_ADAPTER) and not before.names_adapter:
            self.traits = replace(self.traits, names_adapter=True)
        return self.traits is not before
