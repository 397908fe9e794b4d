"""The requests that routing makes of engines on its own account. Each front supplies the means to send them."""

from typing import Protocol

from coordinator.core.fleet import RankId
from coordinator.routing.request import EngineBody


class EngineCalls(Protocol):
    """Sends a JSON body to an engine, to tokenize a prompt or to prefill a slice of it."""

    async def post(self, rank: RankId, path: str, body: EngineBody, credentials: bytes) -> bytes:
        """The whole reply. Raises OSError if none comes in time, or if it is an error.

        Cancelling the call closes its connection, which stops the engine's work on it.
        """
