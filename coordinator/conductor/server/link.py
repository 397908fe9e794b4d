"""The conductor's end of a link from a front end or a supervisor."""

import hmac
import logging
from collections.abc import Callable
from typing import Any

from coordinator.ipc.channel import MAX_FRAME_BYTES, Channel
from coordinator.ipc.conductor import Hello, Welcome, to_conductor

log = logging.getLogger(__name__)

MAX_HELLO_BYTES = 4096


def key_matches(expected: str | None, given: str | None) -> bool:
    return expected is None or hmac.compare_digest(expected.encode(), (given or "").encode(errors="replace"))


class ClientLink(Channel):
    """A connection from a front end or supervisor, whose messages are passed on once it has shown the key."""

    def __init__(
        self,
        api_key: str | None,
        on_message: Callable[["ClientLink", Any], None],
        on_close: Callable[["ClientLink"], None],
    ) -> None:
        super().__init__(to_conductor, self._receive, lambda: on_close(self))
        self.frames.max_frame_bytes = MAX_HELLO_BYTES
        self.greeted = False
        self.tickets: set[int] = set()
        self._api_key = api_key
        self._pass_on = on_message

    def _receive(self, message: Any) -> None:
        if self.greeted:
            self._pass_on(self, message)
        elif not isinstance(message, Hello):
            self.abort()
        elif key_matches(self._api_key, message.api_key):
            self.greeted = True
            self.frames.max_frame_bytes = MAX_FRAME_BYTES
            self._pass_on(self, message)
        else:
            log.warning("refused a link whose key is missing or wrong")
            self.send(
                Welcome(message.id, "the conductor refused the key; conductor.api_key must be its KV_CONDUCTOR_API_KEY")
            )
            self.close()
