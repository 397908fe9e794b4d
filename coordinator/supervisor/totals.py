"""Adds up the front ends' metrics."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from coordinator.core.records import MetricFamily


def add_families(families: Iterable[MetricFamily]) -> list[MetricFamily]:
    heads: dict[str, MetricFamily] = {}
    sums: dict[str, dict[tuple[str, tuple[tuple[str, str], ...]], float]] = {}
    for family in families:
        heads.setdefault(family.name, family)
        totals = sums.setdefault(family.name, {})
        for name, labels, value in family.samples:
            if not name.endswith("_created"):
                key = name, tuple(sorted(labels.items()))
                totals[key] = totals.get(key, 0.0) + value
    return [
        MetricFamily(
            head.name,
            head.kind,
            head.documentation,
            [(name, dict(labels), value) for (name, labels), value in sums[head.name].items()],
        )
        for head in heads.values()
    ]


def cumulative(families: Iterable[MetricFamily]) -> list[MetricFamily]:
    """What outlives a front end: its counts stay in the totals, while its gauges describe nothing any more."""
    return [family for family in families if family.kind != "gauge"]


def only_of(families: Iterable[MetricFamily], label: str, values: Collection[str | None]) -> list[MetricFamily]:
    """Without the series that have another value of the label. Those that have none stay."""
    kept = {"", *values}
    return [
        replace(family, samples=[sample for sample in family.samples if sample[1].get(label, "") in kept])
        for family in families
    ]
