"""Reads from a load report whether requests wait inside the engine for room, and not just for a prefill to end."""

import math
from itertools import islice

from coordinator.core.fleet import EngineLoad
from coordinator.scheduler.load.limits import FULL_USAGE, Evidence
from coordinator.scheduler.load.rank_state import MAX_STEP_TOKENS, RankState

FRESH_OVERHEADS = 2.0
"""A request that was sent within so many fixed times may only be waiting for the next step."""
LEAST_STEP_TOKENS = 2048
"""Engines on accelerators prefill at least so many tokens in a step, so fewer leave room for the next request."""
NEARLY_ALL = 0.95


def learn_limits(state: RankState, report: EngineLoad, now: float) -> None:
    """Call it before the rank's state takes the report."""
    admission = state.admission
    evidence = _evidence(state, report, now)
    usage = report.kv_usage if report.kv_usage is not None and 0 <= report.kv_usage <= 1 else None
    out_of_memory = bool(evidence) and _lacks_memory(state, usage)
    if evidence:
        for reservation in state.prefilling:
            reservation.timed = False
    admission.take_count(report.running + report.waiting)
    admission.learnt.take_report(report.running, 0 if out_of_memory else evidence, admission.sequences)
    running_tokens = 0.0 if _has_other_traffic(state, report) else _running_tokens(state, report)
    admission.memory.take_report(usage, running_tokens, out_of_memory)


def _evidence(state: RankState, report: EngineLoad, now: float) -> Evidence:
    """There is some if requests wait while the rank decodes, and has little or no prefill to keep them waiting."""
    prefills = list(state.prefilling)
    decoding, started = _sent(state) - len(prefills), max(len(prefills) - report.waiting, 0)
    if not (report.waiting and decoding and 0 < report.running <= decoding + started):
        return 0
    if _has_other_traffic(state, report):
        return 0
    if state.instance is not None and state.instance.role == "decode":
        # It also counts as waiting those whose KV is being computed or is on its way.
        return 1 if report.waiting > state.admission.incoming else 0
    if not prefills:
        return 2
    first_waiting, last_finish = prefills[started], state.sampler.last_finish
    if now - first_waiting.sent < min(FRESH_OVERHEADS * state.overhead_seconds, now - state.reported):
        return 0
    passed_over = report.waiting > 1 and max(first_waiting.sent, state.reported) < last_finish
    if started:
        return 1 if passed_over and sum(each.new_tokens for each in prefills[:started]) < LEAST_STEP_TOKENS else 0
    # vLLM's figures are those of its last step, so a prefill can show as waiting for the whole of its first.
    step_seconds = state.seconds_left() * min(MAX_STEP_TOKENS / state.prefill_tokens, 1.0) + state.overhead_seconds
    if passed_over or now - max(first_waiting.sent, last_finish) > step_seconds:
        return 2
    return 0 if report == state.report else 1


def _sent(state: RankState) -> int:
    """The sequences of all its open requests, slices included."""
    return state.in_flight - state.admission.requests + state.admission.sequences


def _has_other_traffic(state: RankState, report: EngineLoad) -> bool:
    """A request may have ended since the engine counted."""
    return report.running + report.waiting > _sent(state) + 1


def _lacks_memory(state: RankState, usage: float | None) -> bool:
    if usage is None:
        return False
    if not state.prefilling or state.capacity_tokens == math.inf:
        return usage > FULL_USAGE
    return usage + next(iter(state.prefilling)).kv_tokens / state.capacity_tokens > NEARLY_ALL


def _running_tokens(state: RankState, report: EngineLoad) -> float:
    """What is booked for the sequences that run. Those that wait are the latest prefills, and then any others."""
    admission = state.admission
    waiting = [each for each in islice(reversed(state.prefilling), report.waiting) if each.sequences]
    sequences = admission.sequences - sum(each.sequences for each in waiting)
    tokens = admission.kv_tokens - sum(each.kv_tokens for each in waiting)
    return tokens * min(report.running / sequences, 1.0) if sequences > 0 else 0.0
