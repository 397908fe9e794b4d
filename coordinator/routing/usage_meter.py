"""Takes the engine's token counts from a reply as it passes, and estimates those that never come."""

from coordinator.core.usage import Usage, UsageKind
from engine_adapters.apis import Api
from engine_adapters.apis.fields import Body
from engine_adapters.apis.usage import Counts, read_counts

_NOTHING = Counts()


class UsageMeter:
    """Reads one reply: whole, or as batches of whole events. The larger the batches, the less it costs."""

    __slots__ = ("_api", "_by_sequence", "_later_events", "_reads_every_event")

    def __init__(self, api: Api, body: Body) -> None:
        self._api = api
        self._reads_every_event = api.counts_each_sequence and api.has_several_choices(body)
        self._by_sequence: dict[int, Counts] = {}
        self._later_events = 0
        """The events with output that no count of the engine's covers."""

    def read_reply(self, reply: bytes) -> None:
        self._by_sequence = read_counts(reply)

    def read_events(self, events: bytes) -> None:
        api = self._api
        key = api.output_tokens_key
        if self._reads_every_event:
            for line in events.splitlines():
                self._read_line(line, 0)
        elif (last := events.rfind(key)) >= 0:
            if api.has_early_usage and not self._by_sequence:
                self._read_line(events, events.find(key))
            if self._read_line(events, last):
                self._later_events = 0
                return
        if not self._reads_every_event:
            self._later_events += events.count(api.output_event_marker)

    def counts(self) -> Counts:
        """What the engine has said so far, of all the sequences together."""
        if len(self._by_sequence) <= 1:
            return next(iter(self._by_sequence.values()), _NOTHING)
        columns = zip(*self._by_sequence.values(), strict=True)
        return Counts(*(None if None in column else sum(column) for column in columns))

    def output_so_far(self) -> int:
        """Beyond the engine's last count, an event is taken for one token."""
        reported = self.counts().output or 0
        return reported + max(self._later_events - (0 if reported else self._api.empty_first_events), 0)

    def _read_line(self, events: bytes, position: int) -> bool:
        """Takes the counts in the line at that position. Returns whether they include any output."""
        start, end = events.rfind(b"\n", 0, position) + 1, events.find(b"\n", position)
        has_output = False
        if events.startswith(b"data:", start):
            for index, new in read_counts(events[start + 5 : end if end >= 0 else None]).items():
                # An event that leaves out the prompt leaves it as an earlier one gave it.
                old = new if new.prompt is not None else self._by_sequence.get(index, new)
                self._by_sequence[index] = Counts(old.prompt, old.cached, new.output)
                has_output = bool(new.output)
        return has_output


def usage_of(told: Counts, guessed: Usage) -> Usage:
    """The engine's counts, with our own where it gave none."""
    prompt = guessed.prompt if told.prompt is None else told.prompt
    cached = guessed.cached if told.cached is None else told.cached
    output = guessed.output if told.output is None else told.output
    estimated: tuple[UsageKind, ...] = ()
    if None in told:
        kinds: tuple[UsageKind, ...] = ("prompt", "cached", "output")
        estimated = tuple(kind for kind, count in zip(kinds, told, strict=True) if count is None)
    return Usage(prompt, min(cached, prompt), output, estimated)
