"""Background load whose every reply is checked."""

import threading

from tests.support.client import CHAT, prose, request_body
from tests.support.waiting import eventually

OUTPUT_TOKENS = 8
CACHE_ALONE = {"policy": "kv_cache_affinity", "kv_affinity": {"load_weight": 0}}
"""For checks of affinity amid traffic. The default policy rightly gives up a hit on a rank that is running late."""


class Traffic:
    """Chats run while the `with` block does. At its end each must have had the text that one of `engines` gives."""

    def __init__(self, coordinator, *engines, clients=3):
        self._coordinator = coordinator
        self._engines = engines
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=(client,)) for client in range(clients)]
        self.completed = []
        self.failures = []

    def _run(self, client):
        while not self._stop.wait(0.02):
            text = f"{prose(100, client)} {prose(5)}"
            body = request_body(CHAT, self._engines[0].model, text, OUTPUT_TOKENS, stream=client > 0)
            try:
                reply = self._coordinator.post(CHAT, body)
                assert reply.text in [engine.expected_text(CHAT, body, OUTPUT_TOKENS) for engine in self._engines], (
                    reply
                )
                self.completed.append(reply)
            except Exception as failure:
                self.failures.append(failure)

    def wait_for(self, more_requests):
        target = len(self.completed) + more_requests
        eventually(lambda: len(self.completed) >= target or self.failures, 60)
        assert not self.failures, self.failures[:3]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        assert not self.failures, self.failures[:3]
