"""Keeps slices out of a client's usage: what its own request computed ahead was no cache hit."""

from typing import NamedTuple

from coordinator.proxy.http import sse
from engine_adapters.apis import Api


class SlicedUsage(NamedTuple):
    """Rewrites the cached count in the reply to a request whose prompt was prefilled in slices."""

    api: Api
    sliced_tokens: int
    most_cached_tokens: int | None
    """A larger count is not the prefill rank's: vLLM's decode instance counts all that it was handed."""

    def in_reply(self, reply: bytes) -> bytes:
        cached = self.api.cached_tokens(reply)
        if not cached or (self.most_cached_tokens is not None and cached > self.most_cached_tokens):
            return reply
        return self.api.count_as_computed(reply, min(cached, self.sliced_tokens))

    def in_events(self, events: bytes) -> bytes:
        if self.api.cached_tokens_key not in events:
            return events
        return b"".join(map(self.in_reply, sse.each_event(events)))
