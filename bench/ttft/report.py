"""Prints the tables of docs/benchmarks.md from a folder of results, and draws its plots."""

import argparse
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from bench import peers
from bench.ttft import results
from bench.ttft.results import Run
from bench.ttft.routers import NAMES, OURS, split
from bench.ttft.workloads import WORKLOADS

COLOURS = ("#0b6bcb", "#5fa3e8", "#a9cdf3", "#17a2a2", "#3a9d5d", "#9bd0ad", "#e8890c", "#f3c07e", "#8a63d2")
"""One for each of NAMES."""

ByWorkload = dict[str, list[Run]]


def by_workload(runs: Iterable[Run]) -> ByWorkload:
    """In the order in which workloads and routers are defined."""
    ordered = sorted(runs, key=lambda run: (list(WORKLOADS).index(run.plan.workload), _place(run), run.plan.seed))
    return {name: list(group) for name, group in groupby(ordered, key=lambda run: run.plan.workload)}


def label(run: Run) -> str:
    return run.plan.router.replace(":", " ", 1) + (f", seed {run.plan.seed}" if run.plan.seed else "")


def ratios(workloads: ByWorkload) -> Iterator[list[str]]:
    """Each of our runs against the peer with the lowest mean on the same requests."""
    for name, runs in workloads.items():
        whole = [run for run in runs if not run.overloaded]
        for ours in (run for run in whole if run.plan.router == OURS):
            alike = [run for run in whole if (run.plan.seed, run.plan.limit) == (ours.plan.seed, ours.plan.limit)]
            if rivals := [run for run in alike if peers.package_of(split(run.plan.router)[0]) != OURS]:
                best = min(rivals, key=lambda run: run.summary.mean_seconds)
                fields = ("mean_seconds", "median_seconds", "p99_seconds", "output_token_seconds")
                pairs = [(getattr(ours.summary, field), getattr(best.summary, field)) for field in fields]
                pooled = f"{ours.summary.cached_share / ours.pooled_share:.1%}" if ours.pooled_share else ""
                yield [name, label(best), *(f"{our / its:.2f}" if our and its else "" for our, its in pairs), pooled]


def tables(runs: Sequence[Run]) -> str:
    opened = by_workload(run for run in runs if run.turns_per_minute is None)
    closed = by_workload(run for run in runs if run.turns_per_minute is not None)
    figures = "Cached | Mean | Median | p99 | Worst"
    compared = "Our mean over its | Median | p99 | Time an output token | Our cached share over one pooled cache's"
    sections = [
        _table("Workload | Best peer", compared, "", ratios(opened)),
        _table("Workload | Router", figures, "Notes", _rows(opened)),
        _table("Workload | Router", f"Turns a minute | {figures}", "Notes", _rows(closed)),
        f"The machine was at most {max(run.machine_cpu_share for run in runs):.0%} busy, and at p99 requests left at "
        f"most {1000 * max(run.send_lag_p99_seconds for run in runs):.0f} ms late.",
    ]
    return "\n\n".join(filter(None, sections))


def plot_open_loop(workloads: ByWorkload, path: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(len(workloads), 3)
    rows = -(-len(workloads) // columns)
    figure = Figure(figsize=(max(4.4 * columns, 9), 2.3 * rows + 0.9), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False).flatten()
    for axes, (name, runs) in zip(grid, workloads.items(), strict=False):
        means = [0.0 if run.overloaded else run.summary.mean_seconds for run in runs]
        # A router that is far behind would flatten the bars that are worth comparing.
        width = min(max(means), 4 * min(filter(None, means), default=0.0)) or 1.0
        bars = axes.barh(range(len(runs)), [min(mean, width) for mean in means], color=[*map(_colour, runs)])
        texts = [f"{mean:.3g}{' (off scale)' if mean > width else ''}" if mean else "overloaded" for mean in means]
        axes.bar_label(bars, texts, padding=3)
        axes.set_yticks(range(len(runs)), [textwrap.shorten(label(run), 32) for run in runs])
        axes.set(title=name, xlim=(0, width * 1.5), ylim=(max(len(runs), 4) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    for axes in grid[len(workloads) :]:
        axes.set_visible(False)
    figure.suptitle("Mean time to first token: real routers and sockets, eight engines with modelled compute")
    figure.supxlabel("trace seconds (lower is better)", fontsize="medium")
    figure.savefig(path, dpi=110)


def plot_closed_loop(workloads: ByWorkload, path: Path) -> None:
    from matplotlib.figure import Figure

    curves: dict[str, list[Run]] = {}
    for runs in workloads.values():
        for run in runs:
            curves.setdefault(label(run), []).append(run)
    panels: dict[str, Callable[[Run], float | None]] = {
        "Turns a minute": lambda run: run.turns_per_minute,
        "Median wait, trace seconds": lambda run: run.summary.median_seconds,
        "Worst wait, trace seconds": lambda run: run.summary.worst_seconds,
    }
    counts = [WORKLOADS[name].agents for name in workloads]
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    for axes, (title, value) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for name, runs in curves.items():
            agents = [WORKLOADS[run.plan.workload].agents for run in runs]
            axes.plot(agents, [*map(value, runs)], marker="o", label=name, color=_colour(runs[0]))
        axes.set(title=title, xlabel="agents", xscale="log")
        axes.set_xticks(counts, [*map(str, counts)])
        axes.minorticks_off()
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle("Agents in a closed loop: real routers and sockets, eight engines with modelled compute")
    figure.savefig(path, dpi=110)


def _place(run: Run) -> int:
    return NAMES.index(split(run.plan.router)[0])


def _colour(run: Run) -> str:
    return COLOURS[_place(run)]


def _rows(workloads: ByWorkload) -> Iterator[list[str]]:
    for name, runs in workloads.items():
        for number, run in enumerate(runs):
            summary, notes = run.summary, []
            cells = [] if run.turns_per_minute is None else [f"{run.turns_per_minute:.0f}"]
            cells += [f"{summary.cached_share:.3f}", f"{summary.mean_seconds:.2f}", f"{summary.median_seconds:.2f}"]
            cells += [f"{summary.p99_seconds:,.1f}", f"{summary.worst_seconds:,.0f}"]
            if run.overloaded:
                cells = [""] * len(cells)
                notes.append(f"overloaded, cut off after {summary.requests:,} requests")
            elif summary.output_token_seconds:
                notes.append(f"{1000 * summary.output_token_seconds:.1f} ms an output token")
            if run.refusals:
                notes.append(f"{run.refusals:,} refusals")
            if run.plan.limit:
                notes.append(f"first {run.plan.limit:,} requests")
            yield ["" if number else name, label(run), *cells, "; ".join(notes + run.doubts())]


def _table(names: str, numbers: str, notes: str, rows: Iterable[Sequence[str]]) -> str:
    """The headings of the columns, in three groups of which only `numbers` is aligned right. No rows, no table."""
    groups = [(group, rule) for group, rule in ((names, "---|"), (numbers, "--:|"), (notes, "---|")) if group]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    head = f"| {' | '.join(group for group, _ in groups)} |"
    rules = "|" + "".join(rule * (group.count("|") + 1) for group, rule in groups)
    return "\n".join([head, rules, *lines]) if lines else ""


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.ttft.report", description=__doc__)
    parser.add_argument("results", type=Path, help="the folder that bench.ttft wrote to")
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="where to put ttft.png and agents.png")
    arguments = parser.parse_args(argv)
    if not (runs := results.load(arguments.results)):
        parser.error(f"{arguments.results} holds no results")
    print(tables(runs))
    if arguments.plots:
        if opened := by_workload(run for run in runs if run.turns_per_minute is None):
            plot_open_loop(opened, arguments.plots / "ttft.png")
        curve = (run for run in runs if run.turns_per_minute is not None)
        if closed := by_workload(run for run in curve if not WORKLOADS[run.plan.workload].real_outputs):
            plot_closed_loop(closed, arguments.plots / "agents.png")


if __name__ == "__main__":
    main()
