"""What is wrong with the fleet, and what to do about it."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from msgspec import Struct

from coordinator.admin.reports import InstanceReport

_FOR_STATE = {
    "down": "Check that the engine runs and can be reached; it returns by itself.",
    "tripped": "Read the engine's log; it returns by itself once a test request works.",
}


class Trouble(Struct):
    """One fault, in a few words for the page's header, and in full with what to do."""

    summary: str
    detail: str


def fleet_troubles(
    models: Iterable[str], instances: Collection[InstanceReport], lost: Mapping[str, str | None]
) -> Iterator[Trouble]:
    """`lost` gives the model of each instance that left the fleet without draining."""
    for model in models:
        own = [each for each in instances if each.model == model]
        if not _is_served(own):
            counts = Counter(f"{each.role or 'mixed'} {each.state}" for each in own)
            found = ", ".join(f"{count} {kind}" for kind, count in counts.items()) or "none"
            advice = "Start, wake or uncordon one; a prefill instance also needs a decode instance of its group."
            yield Trouble(f"{model} is not served", f"Requests for {model} fail. Its instances: {found}. {advice}")
    for each in instances:
        if each.state in _FOR_STATE:
            why = f" ({each.error})" if each.error else ""
            yield Trouble(f"{each.id} is {each.state}", f"{each.id} is {each.state}{why}. {_FOR_STATE[each.state]}")
        elif out := [str(rank.dp_rank) for rank in each.ranks if not rank.available]:
            summary = f"{each.id} rank {', '.join(out)} is tripped"
            yield Trouble(summary, f"{summary}. {_FOR_STATE['tripped']}")
    for name, its_model in lost.items():
        detail = (
            f"{name} ({its_model}) lost its link without draining. Read the worker's log; it rejoins when it dials."
        )
        yield Trouble(f"{name} has gone", detail)


def hold_troubles(holds: Mapping[str, float], waiting: Mapping[str, int], now: float) -> Iterator[Trouble]:
    """`holds` gives the time at which each model's hold ends, and `waiting` how many of its requests wait for that."""
    for model, ends_at in holds.items():
        detail = (
            f"{model} is held for up to {max(ends_at - now, 0):.0f} s more, with {waiting.get(model, 0):,} waiting. "
            f"POST /models/{model}/resume ends a hold; one for clearing the caches ends by itself."
        )
        yield Trouble(f"{model} is held", detail)


def _is_served(instances: Iterable[InstanceReport]) -> bool:
    serving = {(each.role, each.handoff, each.group) for each in instances if each.state == "serving"}
    return any(role == "mixed" or (role == "prefill" and ("decode", *pair) in serving) for role, *pair in serving)
