"""What is wrong with the fleet, and what to do about it."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from msgspec import Struct

from coordinator.admin.reports import InstanceReport
from coordinator.config.schema import ModelConfig

LEAST_FAILURES = 3
LEAST_FAILED_SHARE = 0.05

_FOR_STATE = {
    "down": "Check that the engine runs and can be reached; it returns by itself.",
    "tripped": "Read the engine's log; it returns by itself once a test request works.",
}


class Trouble(Struct):
    """One fault, in a few words for the page's header, and in full with what to do."""

    summary: str
    detail: str


def fleet_troubles(
    models: Mapping[str, ModelConfig],
    instances: Collection[InstanceReport],
    lost: Mapping[str, str | None],
    waiting: Mapping[str, int],
) -> Iterator[Trouble]:
    """`lost` gives the model of each instance that left without draining; `waiting` counts requests by model."""
    for model, settings in models.items():
        own, wait_seconds = [each for each in instances if each.model == model], settings.autoscaling.wait_seconds
        is_scaled_to_zero = wait_seconds and not own and not waiting.get(model)
        if not (_is_served(own) or is_scaled_to_zero):
            counts = Counter(f"{each.role or 'mixed'} {each.state}" for each in own)
            found = ", ".join(f"{count} {kind}" for kind, count in counts.items()) or "none"
            advice = "Start, wake or uncordon one; a prefill instance also needs a decode instance of its group."
            fate = f"wait up to {wait_seconds:g} s ({waiting.get(model, 0):,} do now)" if wait_seconds else "fail"
            yield Trouble(f"{model} is not served", f"Requests for {model} {fate}. Its instances: {found}. {advice}")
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


def failure_troubles(requests: Mapping[tuple[str, ...], float], seconds: float) -> Iterator[Trouble]:
    """`requests` counts those of the last `seconds` by model and status. They can fail on healthy instances."""
    totals: Counter[str] = Counter()
    failures: dict[str, Counter[str]] = {}
    for (model, status), count in requests.items():
        totals[model] += int(count)
        if status.startswith("5"):
            failures.setdefault(model, Counter())[status] += int(count)
    for model, statuses in failures.items():
        if (failed := statuses.total()) >= max(LEAST_FAILURES, LEAST_FAILED_SHARE * totals[model]):
            what = f"requests for {model}" if model else "requests"
            detail = (
                f"In the last {seconds:g} s, {failed:,} of {totals[model]:,} {what} failed, most with status "
                f"{statuses.most_common(1)[0][0]}. Click one under Recent decisions for the cause."
            )
            yield Trouble(f"{what} are failing", detail)


def _is_served(instances: Iterable[InstanceReport]) -> bool:
    serving = {(each.role, each.handoff, each.group) for each in instances if each.state == "serving"}
    return any(role == "mixed" or (role == "prefill" and ("decode", *pair) in serving) for role, *pair in serving)
