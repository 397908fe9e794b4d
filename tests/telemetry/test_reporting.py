import asyncio
import logging

from coordinator.core.records import RequestRecord
from coordinator.telemetry.metrics import FrontEndMetrics
from coordinator.telemetry.reporting import MOST_WAITING, Finished, Reporter


def finished(number):
    return Finished(RequestRecord(request_id=str(number), started_at=1000.0, path="/", status=404), 2.25, None, None)


async def test_every_request_is_logged_once_in_order_with_the_time_of_its_end(caplog):
    caplog.set_level(logging.INFO, "coordinator")
    reporter = Reporter(FrontEndMetrics())
    for number in range(MOST_WAITING + 2):
        reporter.add(finished(number))
    assert len(caplog.records) == MOST_WAITING
    async with asyncio.timeout(30):
        while len(caplog.records) == MOST_WAITING:
            await asyncio.sleep(0.01)
    reporter.flush()
    assert [line.fields["id"] for line in caplog.records] == list(map(str, range(MOST_WAITING + 2)))
    assert {(line.created, line.msecs) for line in caplog.records} == {(1002.25, 250)}
