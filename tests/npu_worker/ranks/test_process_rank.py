import asyncio
from unittest.mock import Mock

import pytest

from engine_adapters.npu_worker.engine import EngineUnavailable, Settings
from engine_adapters.npu_worker.ranks import process_rank
from engine_adapters.npu_worker.ranks.process_rank import ProcessRank, Report


async def test_a_late_answer_is_not_taken_for_the_next_ones(monkeypatch):
    rank = ProcessRank(Settings(model="unused"), 0)
    rank._writer = Mock()
    with monkeypatch.context() as patch, pytest.raises(EngineUnavailable, match="rank 0 did not answer"):
        patch.setattr(process_rank, "_ANSWER_SECONDS", 0.01)
        await rank.clear_cache()

    async def reports():
        yield Report(cleared=True)
        yield Report(cleared=False)

    cleared, _ = await asyncio.gather(rank.clear_cache(), rank._listen(reports(), Mock()))
    assert cleared is False
