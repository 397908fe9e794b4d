"""What the ranks of one instance have in common, as configured and then as their events show it."""

import logging
from dataclasses import dataclass

from msgspec.structs import replace

from engine_adapters.events import UNNAMED_ADAPTER, EventTraits, Stored

log = logging.getLogger(__name__)

DEFAULT_NAMESPACE = "default"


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
    confirmed: bool = False
    """Whether events of this block size have come since the engine last started."""
    _overruled: tuple[int, int] = (0, 0)

    def __post_init__(self) -> None:
        self.block_size = self.configured_block_size

    def configure(self, block_size: int) -> None:
        self.configured_block_size = block_size
        if not self.confirmed and self._overruled != (block_size, self.block_size):
            self.block_size = block_size

    def unconfirm(self) -> None:
        self.confirmed = False
        self.configure(self.configured_block_size)

    def adopt(self, block_size: int) -> None:
        self.block_size, self.confirmed = block_size, True
        sizes = (self.configured_block_size, block_size)
        if sizes[0] != sizes[1] and sizes != self._overruled:
            self._overruled = sizes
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
