"""Log lines share a write only as far as a pipe keeps it in one piece."""

import logging
import select
import sys
from types import SimpleNamespace

from coordinator.process.logs import _Handler


def test_a_batch_of_lines_is_written_whole_and_in_order_in_few_writes(monkeypatch):
    writes, lines = [], [f"{number:099}" for number in range(100)]
    monkeypatch.setattr(sys, "stderr", SimpleNamespace(write=writes.append, flush=lambda: None))
    handler = _Handler()
    for line in lines:
        handler.handle(logging.makeLogRecord({"msg": line, "more_follow": line != lines[-1]}))
    assert [line for write in writes for line in write.splitlines()] == lines
    assert max(map(len, writes)) <= select.PIPE_BUF
    assert len(writes) == -(-len(lines) // (select.PIPE_BUF // 100))
