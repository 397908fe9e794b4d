"""Works out what a request is charged for, from all that its attempts have shown."""

import time

from coordinator.core.records import RequestRecord
from coordinator.core.usage import Usage
from coordinator.proxy.continuation.begin import AnyContinuation
from coordinator.proxy.forwarding.reply_speeds import ReplySpeeds
from coordinator.proxy.http import sse
from coordinator.routing.request import RouteRequest
from coordinator.routing.usage_meter import UsageMeter, usage_of
from engine_adapters.apis.usage import Counts

USAGE_HINT = b'"total_tokens"'
"""What the event has that carries a stream's usage and nothing else."""
_NO_CHOICES = b'"choices":[]'
"""As the engines write it, which saves parsing the event."""


class RequestUsage:
    """The usage of one request. Of its attempts, only those whose output the client gets are counted."""

    __slots__ = ("_charged_output", "_request", "hides_event", "is_complete", "meter", "placed_at")

    def __init__(self, request: RouteRequest) -> None:
        """Edits the request, if its stream would otherwise end without usage."""
        self._request = request
        self._charged_output = 0
        self.meter = UsageMeter(request.api, request.body.fields)
        self.placed_at = 0.0
        """When the last attempt got its rank."""
        self.is_complete = False
        """Whether an engine has brought the reply to its end."""
        edits = request.api.stream_usage_edits(request.body.fields) if request.streamed else {}
        self.hides_event = bool(edits)
        """Whether the usage event is one that the client did not ask for."""
        if edits:
            request.edits = request.edits | edits

    def start_again(self) -> None:
        """Forgets an attempt of which the client has had nothing."""
        self.meter = UsageMeter(self._request.api, self._request.body.fields)

    def new_output(self, continuation: AnyContinuation | None) -> int | None:
        """The output tokens since the last call, which are those of one attempt. None if none were seen."""
        total = self._output(continuation)
        new, self._charged_output = total - self._charged_output, total
        return new if new > 0 else None

    def total(self, record: RequestRecord, continuation: AnyContinuation | None, speeds: ReplySpeeds) -> Usage:
        """For when the request has ended. A reply that its engine has counted is added to `speeds`."""
        request, seconds = self._request, time.monotonic() - self.placed_at
        guessed_output = self._output(continuation)
        prompt, cached, output = self.meter.counts()
        was_split = any(attempt.decode_instance is not None for attempt in record.attempts)
        if continuation is not None:
            # The engine that broke off took its count with it, so the text that it wrote is tokenized again.
            cached, output = None if was_split else continuation.usage().cached_tokens, None
        elif cached is None or was_split:
            cached = record.reported_cached_tokens
        else:
            cached = max(cached - record.sliced_tokens, 0)
        if not request.api.generates:
            cached, output = cached or 0, output or self.meter.output_so_far()
        elif not self.is_complete:
            output = None
            if not request.streamed:
                guessed_output += speeds.output_after(request, seconds)
        elif output:
            speeds.add(request, output, seconds)
        guessed = Usage(request.prompt_tokens, record.predicted_cached_tokens or 0, guessed_output)
        return usage_of(Counts(prompt, cached, output), guessed)

    def _output(self, continuation: AnyContinuation | None) -> int:
        return self.meter.output_so_far() if continuation is None else continuation.usage().output_tokens


def without_usage_event(events: bytes) -> bytes:
    return b"".join(event for event in sse.each_event(events) if not _is_only_usage(event))


def _is_only_usage(event: bytes) -> bool:
    if USAGE_HINT not in event:
        return False
    if _NO_CHOICES in event:
        return True
    fields = sse.payload(event)
    return bool(fields.get("usage")) and not fields.get("choices")
