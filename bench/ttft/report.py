"""The table and the plot."""

from pathlib import Path

from msgspec import Struct

from bench.ttft.runs import OURS, Run
from bench.ttft.workloads import OUTPUT_STRIDE

COLOURS = ("#0b6bcb", "#e8890c", "#8a63d2", "#3a9d5d", "#8c8c8c", "#bdbdbd")


class Comparison(Struct):
    workload: str
    pooled_share: float
    runs: list[Run]

    def verdict(self) -> str | None:
        real = [run for run in self.runs if not run.simulated and not run.overloaded]
        ours = next((run.summary for run in real if run.router == OURS), None)
        best = min((run for run in real if run.router != OURS), key=lambda run: run.summary.mean_seconds, default=None)
        if ours is None or best is None:
            return None
        ratios = {
            "mean": ours.mean_seconds / best.summary.mean_seconds,
            "p99": ours.p99_seconds / best.summary.p99_seconds,
        }
        if ours.output_token_seconds and best.summary.output_token_seconds:
            ratios["time per output token"] = ours.output_token_seconds / best.summary.output_token_seconds
        text = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
        pooled = f"; cached {ours.cached_share / self.pooled_share:.1%} of pooled" if self.pooled_share else ""
        return f"{self.workload}: against {best.router}, {text}{pooled} ({self.pooled_share:.3f})"


class Results(Struct):
    speed: float
    seed: int
    comparisons: list[Comparison]
    version: int = 1


HEADER = "| Workload | Router | Cached | Mean | Median | p99 | Worst | Notes |\n|---|---|--:|--:|--:|--:|--:|---|"


def label(run: Run) -> str:
    return run.router.replace(":", " ") + (" (simulated)" if run.simulated else "")


def row(workload: str, run: Run) -> str:
    summary, notes = run.summary, []
    figures = (
        f"{summary.cached_share:.3f} | {summary.mean_seconds:.2f} | {summary.median_seconds:.2f} | "
        f"{summary.p99_seconds:.1f} | {summary.worst_seconds:.0f}"
    )
    if run.overloaded:
        figures = " | " * 4
        notes.append(f"overloaded, cut off after {summary.requests:,} requests")
    elif summary.unserved:
        notes.append(f"{summary.unserved:,} failed")
    if summary.output_token_seconds and not run.overloaded:
        notes.append(f"{1000 * summary.output_token_seconds / OUTPUT_STRIDE:.1f} ms an output token")
    if run.cpu_bound:
        notes.append(
            f"CPU-bound ({run.machine_cpu_share:.0%} busy, sends {1000 * run.send_lag_p99_seconds:.0f} ms late)"
        )
    return f"| {workload} | {label(run)} | {figures} | {'; '.join(notes)} |"


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.0 * -(-len(results.comparisons) // 4) + 0.9), layout="constrained")
    columns = min(len(results.comparisons), 4)
    grid = figure.subplots(-(-len(results.comparisons) // columns), columns, squeeze=False).flatten()
    names = list(dict.fromkeys(run.router for each in results.comparisons for run in each.runs if not run.simulated))
    for axes, comparison in zip(grid, results.comparisons, strict=False):
        runs = [run for run in comparison.runs if not run.simulated]
        widest = max((run.summary.mean_seconds for run in runs if not run.overloaded), default=1.0)
        for run in runs:
            place, mean = names.index(run.router), 0.0 if run.overloaded else run.summary.mean_seconds
            axes.barh(place, mean, color=COLOURS[place % len(COLOURS)])
            text = "overloaded" if run.overloaded else f"{mean:.2f}" if mean < 10 else f"{mean:.0f}"
            axes.text(mean + widest * 0.02, place, text, va="center")
        first = axes.get_subplotspec().is_first_col()
        axes.set_yticks(range(len(names)), [name.replace(":", " ") if first else "" for name in names])
        axes.set(title=comparison.workload, xlim=(0, widest * 1.25), ylim=(len(names) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    for axes in grid[len(results.comparisons) :]:
        axes.set_visible(False)
    figure.suptitle("Mean time to first token: real routers and sockets, eight engines with modelled compute")
    figure.supxlabel("trace seconds (lower is better)", fontsize="medium")
    figure.savefig(path, dpi=110)
