"""Teams of clients in closed loops, on a simulated fleet."""

import random
import statistics

from msgspec.structs import replace

from coordinator.simulate.simulation import Scenario, SimulatedRequest, Simulation
from coordinator.simulate.trace import TraceRequest
from tests.scheduler.rig import fresh

BLOCK = 512


def unseen(blocks, least_output=1, most_output=1):
    def requests(draw):
        while True:
            yield fresh(blocks), draw.randint(least_output, most_output)

    return requests


def chats(opening_blocks, turns):
    def requests(draw):
        while True:
            history = fresh(opening_blocks)
            for _ in range(draw.randint(turns // 2, turns * 3 // 2)):
                history = history + fresh(1)
                yield history + fresh(1), 1

    return requests


class Teams(Simulation):
    def __init__(self, ranks, **scenario):
        super().__init__(Scenario(ranks, BLOCK, **scenario))
        self._clients, self._served, self._draw = {}, [], random.Random(0)
        place = self.scheduler.place
        self.scheduler.place = lambda key, wanted, now: place(key, replace(wanted, **self._clients[key][1]), now)

    def add(self, name, clients, requests, pause=0.0, start=0.0, **fields):
        """`fields` are those of its placement requests; its team is its name unless they say otherwise."""
        for _ in range(clients):
            client = name, {"team": name, **fields}, requests(self._draw), pause
            self.clock.at(start + self._draw.uniform(0, 0.1 + pause), self._next, client)
        return self

    def play(self, warm_up, seconds):
        """Afterwards, `served` has the replies that ended after the warm-up."""
        self.clock.run(until=self.clock.now + warm_up)
        self._served.clear()
        self.clock.run(until=self.clock.now + seconds)
        return self

    def served(self, name=None):
        return [answer for team, answer in self._served if name in (team, None)]

    def median_wait(self, name):
        return statistics.median(answer.first_token_seconds for answer in self.served(name))

    def _next(self, client):
        blocks, output_tokens = next(client[2])
        self._clients[len(self.jobs)] = client
        self.jobs.append(SimulatedRequest(TraceRequest(self.clock.now, len(blocks) * BLOCK - 1, output_tokens, blocks)))
        self._arrive(len(self.jobs) - 1)

    def _finish(self, number, output_tokens):
        super()._finish(number, output_tokens)
        client = self._clients[number]
        self._served.append((client[0], self.answers[number]))
        self.clock.after(self._draw.uniform(0, 2 * client[3]), self._next, client)
