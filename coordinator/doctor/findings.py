"""The doctor's report, which is also its JSON output."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal

from msgspec import Struct

Status = Literal["ok", "warning", "failure"]
"""`failure`: affinity does not work there, or only by asking the engine to tokenize each request."""

Check = Literal[
    "fleet", "engine", "tokenizer", "cache", "events", "block_size", "replay", "pinning", "hits", "slices", "handoff"
]


class Finding(Struct, frozen=True, omit_defaults=True):
    """The result of one check, with the cause and the fix if it did not pass."""

    check: Check
    status: Status
    message: str
    cause: str | None = None
    """A stable name for the fault."""
    fix: str | None = None
    ranks: tuple[int, ...] = ()


class InstanceFindings(Struct):
    """The results of all checks on one instance."""

    instance: str
    description: str
    findings: list[Finding]


class Report(Struct):
    """The doctor's findings for the whole fleet."""

    ok: bool
    instances: list[InstanceFindings]

    def count(self, status: Status) -> int:
        return sum(finding.status == status for each in self.instances for finding in each.findings)


def report_of(instances: list[InstanceFindings]) -> Report:
    report = Report(True, instances)
    report.ok = not report.count("failure")
    return report


def rank_names(ranks: Iterable[int]) -> str:
    """As in "rank 3" or "ranks 0-2, 7"."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ordered) > 1)} {spans}"


def as_text(report: Report) -> str:
    labels = {"ok": "ok  ", "warning": "WARN", "failure": "FAIL"}
    lines = []
    for each in report.instances:
        lines.append(f"{each.instance} ({each.description})")
        for finding in each.findings:
            lines.append(f"  {labels[finding.status]}  {finding.check:<10}  {finding.message}")
            lines += [f"{'':20}fix: {finding.fix}"] if finding.fix else []
    verdict = "Affinity works" if report.ok else "Affinity would not work everywhere"
    lines += ["", f"{verdict}. Failures: {report.count('failure')}, warnings: {report.count('warning')}."]
    # Engines' own words are quoted in messages, and must not drive the terminal.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)
