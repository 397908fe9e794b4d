"""A sweep's results as a table, as JSON and as a plot."""

from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
from rich import box
from rich.table import Table

from coordinator.simulate.agents import LoopSummary
from coordinator.simulate.sweep import Result, Setup, Targets, smallest_fleets

RESULTS_VERSION = 1

AXES: dict[str, Callable[[Setup], float]] = {
    "ranks": lambda setup: setup.ranks,
    "load": lambda setup: setup.load,
    "cache tokens a rank": lambda setup: setup.cache_tokens,
    "agents": lambda setup: setup.agents or 0,
}


def table(results: Sequence[Result]) -> Table:
    """Settings that every run shares are named once, in the title."""
    settings: dict[str, list[str]] = {
        "policy": [result.setup.policy for result in results],
        "ranks": [result.setup.fleet for result in results],
        "cache": [f"{result.setup.cache_tokens:,}" for result in results],
    }
    summaries = [result.summary for result in results]
    if loops := [each for each in summaries if isinstance(each, LoopSummary)]:
        settings["agents"] = [f"{result.setup.agents}" for result in results]
    else:
        settings["load"] = [f"{result.setup.load:g}" for result in results]
    columns = {name: cells for name, cells in settings.items() if len(set(cells)) > 1}
    shared = ", ".join(f"{name} {cells[0]}" for name, cells in settings.items() if name not in columns)
    if loops:
        columns["turns/min"] = [f"{each.turns_per_minute:.0f}" for each in loops]
    columns |= {
        "cached": [f"{each.cached_share:.3f}" for each in summaries],
        "mean": [f"{each.mean_seconds:.2f}" for each in summaries],
        "median": [f"{each.median_seconds:.2f}" for each in summaries],
        "p99": [f"{each.p99_seconds:.1f}" for each in summaries],
        "worst": [f"{each.worst_seconds:.1f}" for each in summaries],
    }
    if any(each.output_token_seconds for each in summaries):
        columns["ms/token"] = [f"{1000 * (each.output_token_seconds or 0):.1f}" for each in summaries]
    if any(each.unserved for each in summaries):
        columns["unserved"] = [f"{each.unserved:,}" for each in summaries]
    if any(each.refusals for each in loops):
        columns["refusals"] = [f"{each.refusals:,}" for each in loops]
    title = "Simulated seconds to first token" + (f" ({shared})" if shared else "")
    drawn = Table(title=title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, min_width=len(title))
    for name in columns:
        drawn.add_column(name, justify="left" if name == "policy" else "right", overflow="fold")
    for row in zip(*columns.values(), strict=True):
        drawn.add_row(*row)
    return drawn


def advice(results: Sequence[Result], targets: Targets) -> list[str]:
    return [
        (f"{policy} with {agents} agents: " if agents else f"{policy} at load {load:g}: ")
        + (
            f"the smallest fleet that meets the targets is {setup.fleet} ranks with {setup.cache_tokens:,} tokens each"
            if setup
            else "none of these fleets meets the targets; try more with --ranks"
        )
        for (policy, load, agents), setup in smallest_fleets(results, targets).items()
    ]


def as_json(results: Sequence[Result], targets: Targets, warnings: Sequence[str]) -> bytes:
    document: dict[str, object] = {"version": RESULTS_VERSION, "results": results, "warnings": warnings}
    if targets != Targets():
        document["targets"] = targets
        document["smallest"] = [
            {"policy": policy, "load": load, "agents": agents, "setup": setup}
            for (policy, load, agents), setup in smallest_fleets(results, targets).items()
        ]
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def plot(results: Sequence[Result], targets: Targets, path: Path) -> None:
    """Lines along the setting that has the most values, or bars if only policies and splits differ."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    along = max(AXES, key=lambda name: len({AXES[name](result.setup) for result in results}))
    positions = sorted({AXES[along](result.setup) for result in results})
    varying = [name for name in AXES if name != along and len({AXES[name](each.setup) for each in results}) > 1]
    series: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda each: AXES[along](each.setup)):
        setup = result.setup
        words = [setup.policy, *(f"{name} {AXES[name](setup):,.10g}" for name in varying)]
        series.setdefault(", ".join([*words, *([f"P:D {setup.split}"] if setup.split else [])]), []).append(result)
    figure = Figure(figsize=(12, 4.2 + len(series) // 12), layout="constrained")
    panels: list[tuple[str, str, float | None]] = [
        ("mean_seconds", "Mean seconds to first token", targets.mean_seconds),
        ("p99_seconds", "p99 seconds to first token", targets.p99_seconds),
        ("cached_share", "Cached share of prompt tokens", None),
    ]
    if results[0].setup.agents:
        panels[:2] = [
            ("turns_per_minute", "Turns a minute", None),
            ("median_seconds", "Median seconds to first token", None),
            ("worst_seconds", "Worst seconds to first token", None),
        ]
    for axes, (field, title, target) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        for number, (name, points) in enumerate(series.items()):
            values = [getattr(point.summary, field) for point in points]
            if len(positions) == 1:
                axes.bar_label(axes.bar(number, values, label=name), fmt="%.3g")
            else:
                axes.plot([AXES[along](point.setup) for point in points], values, marker="o", label=name)
        axes.set(title=title, xlabel=along if len(positions) > 1 else "", xticks=positions if positions[1:] else [])
        if len(positions) > 1 and field.endswith("_seconds"):
            axes.set_yscale("log")
            axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
            axes.yaxis.set_major_formatter("{x:g}")
        if target is not None:
            axes.axhline(target, color="grey", linestyle="--")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=min(len(series), 4))
    figure.suptitle("Simulated")
    figure.savefig(path, dpi=110)
