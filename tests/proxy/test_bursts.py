import asyncio

from coordinator.proxy.bursts import TURN_SECONDS, Bursts


class Requests:
    """Each takes three tenths of a turn on a made-up clock."""

    def __init__(self, count):
        self.served, self.others_seconds = [], 0.0
        self.bursts = Bursts(lambda: len(self.served) * TURN_SECONDS * 0.3 + self.others_seconds)
        self.tasks = [asyncio.create_task(self.serve(number)) for number in range(count)]

    async def serve(self, number):
        await self.bursts.wait_turn(number)
        self.served.append(number)

    async def most_in_a_pass(self, others_seconds=0.0):
        most = 0
        for _ in range(2 * len(self.tasks)):
            before = len(self.served)
            await asyncio.sleep(0)
            self.others_seconds += others_seconds
            most = max(most, len(self.served) - before)
        return most


async def test_a_burst_is_served_in_order_and_one_turn_in_a_pass():
    requests = Requests(300)
    assert await requests.most_in_a_pass() == 4
    assert requests.served == list(range(300))


async def test_turns_grow_when_streams_keep_the_loop_busy():
    assert await Requests(300).most_in_a_pass(others_seconds=10 * TURN_SECONDS) > 15


async def test_clients_that_leave_while_they_wait_hold_up_no_other():
    requests = Requests(300)
    await asyncio.sleep(0)
    for task in requests.tasks[4:290]:
        task.cancel()
    await requests.most_in_a_pass()
    assert requests.served == [*range(4), *range(290, 300)]
