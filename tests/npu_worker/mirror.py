"""What a subscriber can know of a rank's cache, and the check that a rank at rest holds nothing."""

from engine_adapters.npu_worker.core.events import DEVICE, HOST, AllBlocksCleared, BlockStored


class Mirror:
    """Strict: no block is stored twice, removed unseen, or stored under a parent that is in no tier."""

    def __init__(self):
        self.tiers = {DEVICE: {}, HOST: {}}

    def apply(self, events):
        for event in events:
            if isinstance(event, AllBlocksCleared):
                self.__init__()
            elif isinstance(event, BlockStored):
                self._store(event)
            else:
                for block_hash in event.block_hashes:
                    del self.tiers[event.medium][block_hash]

    def prefixes(self, medium):
        """Each cached block as (salt, *every token up to its end)."""
        return set(self.tiers[medium].values())

    def _store(self, event):
        if event.parent_block_hash is None:
            prefix = (event.extra_keys[0][0] if event.extra_keys else None,)
        else:
            prefix = self.tiers[DEVICE].get(event.parent_block_hash) or self.tiers[HOST][event.parent_block_hash]
        assert len(event.token_ids) == len(event.block_hashes) * event.block_size
        for index, block_hash in enumerate(event.block_hashes):
            assert block_hash not in self.tiers[event.medium]
            prefix += tuple(event.token_ids[index * event.block_size : (index + 1) * event.block_size])
            self.tiers[event.medium][block_hash] = prefix


def assert_nothing_held(scheduler):
    assert not (scheduler.waiting or scheduler.running or scheduler.receiving)
    for pool in (scheduler.blocks.device, scheduler.blocks.host):
        assert sorted([*pool._empty, *pool._idle]) == list(range(pool.num_blocks))
        assert not any(pool._holders)
