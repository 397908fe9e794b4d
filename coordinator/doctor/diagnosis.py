"""From evidence to causes. A check is left out where an earlier fault would make it meaningless."""

from collections.abc import Iterator

from coordinator.doctor.evidence import Evidence, Trial
from coordinator.doctor.findings import Finding, Status, rank_names
from coordinator.doctor.slice_diagnosis import check_slices
from coordinator.doctor.stream_diagnosis import check_block_size, check_events, check_replay, ranks_of
from engine_adapters.apis import API_BY_PATH
from engine_adapters.remedies import REMEDIES

TRIPPED_FIX = "see the engine's log; it returns to service by itself once it is well"


def diagnose(evidence: Evidence) -> list[Finding]:
    findings = [*_check_probes(evidence), *_check_availability(evidence)]
    if evidence.instance.role == "decode":
        return findings
    findings.append(_check_tokenizer(evidence))
    # A rank that is out of service is no candidate, so its blocks cannot be looked up.
    answered = [trial for trial in evidence.trials if not trial.error and trial.rank.available]
    if not answered:
        return findings
    if caching_off := _check_caching(evidence, answered):
        return [*findings, caching_off]
    findings += check_events(evidence, answered)
    findings += check_block_size(evidence, answered)
    findings += check_replay(evidence, answered)
    pinning = _check_pinning(evidence, answered)
    findings += [pinning] if pinning else []
    if pinning is None or pinning.status == "ok":
        findings += _check_unpinned_routes(evidence)
        findings += _check_hits(evidence, answered)
        hits_work = findings[-1].check == "hits" and findings[-1].status == "ok"
        if hits_work and evidence.slicing_is_on and (slices := check_slices(evidence)):
            findings.append(slices)
    return findings


def _check_probes(evidence: Evidence) -> Iterator[Finding]:
    instance, trials = evidence.instance, evidence.trials
    failed = [trial for trial in trials if trial.error]
    trouble = f"the probe of {rank_names(ranks_of(failed))} failed: {failed[0].error}" if failed else ""
    if instance.role == "mixed":
        if failed:
            fix = "see the engine's log; check this instance's dp_size and api_key"
            yield Finding("engine", "failure", trouble, "probe_failed", fix, ranks_of(failed))
        else:
            yield Finding("engine", "ok", f"{rank_names(ranks_of(trials))} answered")
        return
    fix = f"{REMEDIES[instance.engine].handoff}; check that handoff: {instance.handoff} is the right one"
    if not trials:
        other = "decode" if instance.role == "prefill" else "prefill"
        message = f"no {other} instance with handoff {instance.handoff} and group {instance.group!r} is serving"
        yield Finding("handoff", "failure", message, "no_partner", "start one, or correct role, handoff or group")
    elif failed:
        yield Finding("handoff", "failure", trouble, "handoff_failed", fix, ranks_of(failed))
    elif not all(trial.first and trial.first.handed_over for trial in trials):
        message = "no blocks were handed over, so decode computes each prompt again"
        yield Finding("handoff", "failure", message, "handoff_failed", fix)
    else:
        partners = ", ".join(sorted({trial.partner[0] for trial in trials if trial.partner}))
        yield Finding("handoff", "ok", f"{instance.handoff} works with {partners}")


def _check_availability(evidence: Evidence) -> Iterator[Finding]:
    if ranks := ranks_of(trial for trial in evidence.trials if not trial.error and not trial.rank.available):
        message = f"out of service, because requests there have been failing: {rank_names(ranks)}"
        yield Finding("engine", "failure", message, "unreachable", TRIPPED_FIX, ranks)


def _check_tokenizer(evidence: Evidence) -> Finding:
    verdict = evidence.tokens
    if verdict.source == "local":
        if verdict.compared:
            return Finding("tokenizer", "ok", f"our ids equal the engine's on {verdict.compared} prompts")
        message = "the engine has no /tokenize, so our chat template could not be compared with its own"
        return Finding("tokenizer", "warning", message, "tokenizer_unchecked")
    fix = "pass --tokenizer (or set the model's tokenizer) with the name or folder that the engine loads"
    if verdict.differs_on is None:
        return Finding("tokenizer", "failure", verdict.warning or "no tokenizer loads", "no_tokenizer", fix)
    if verdict.differs_on == "completions":
        return Finding("tokenizer", "failure", f"wrong tokenizer: {verdict.warning}", "wrong_tokenizer", fix)
    fix = (
        "set the model's chat_template to the engine's --chat-template file and chat_template_kwargs to its "
        "--default-chat-template-kwargs; check the instance's version"
    )
    message = f"a different chat template: {verdict.warning}"
    return Finding("tokenizer", "failure", message, "different_chat_template", fix)


def _check_caching(evidence: Evidence, trials: list[Trial]) -> Finding | None:
    never_hits = all(trial.reported_tokens == 0 and not trial.holders and not trial.new_blocks for trial in trials)
    if evidence.facts.prefix_caching is False:
        message = "the engine says that prefix caching is off"
    elif never_hits and evidence.facts.prefix_caching is None:
        message = "a repeated prompt did not hit and no blocks were announced: prefix caching seems to be off"
    else:
        return None
    return Finding("cache", "failure", message, "prefix_caching_off", REMEDIES[evidence.instance.engine].prefix_caching)


def _check_pinning(evidence: Evidence, trials: list[Trial]) -> Finding | None:
    instance = evidence.instance
    if len(instance.ranks) == 1:
        return None
    fix = REMEDIES[instance.engine].pinning
    if not instance.can_pin("completions"):
        message = "this release cannot be told which rank to use, so a hit is left to chance"
        return Finding("pinning", "failure", message, "pinning_unsupported", fix)
    if strays := [trial for trial in trials if trial.holders - {trial.rank.dp_rank}]:
        wanted = strays[0].rank.dp_rank
        message = (
            f"pinning is ignored: a prompt pinned to rank {wanted} was cached by "
            f"{rank_names(strays[0].holders - {wanted})}"
        )
        fix = f"let any proxy in between pass X-data-parallel-rank; check version and kv_events.ranks; {fix}"
        return Finding("pinning", "failure", message, "pinning_ignored", fix, ranks_of(strays))
    if seen := [trial for trial in trials if trial.holders]:
        return Finding("pinning", "ok", f"each prompt reached its rank, on {rank_names(ranks_of(seen))}")
    return None


def _check_unpinned_routes(evidence: Evidence) -> Iterator[Finding]:
    """The probes are completions, so the other routes are judged by the release."""
    instance = evidence.instance
    served = instance.profile.routes
    if paths := [path for path, api in API_BY_PATH.items() if api.route in served and not instance.can_pin(api.route)]:
        message = f"on {', '.join(paths)} this release picks the rank itself, so a hit there is left to chance"
        fix = "upgrade the engine, or give each rank a port of its own"
        yield Finding("pinning", "warning", message, "route_unpinned", fix)


def _check_hits(evidence: Evidence, trials: list[Trial]) -> Iterator[Finding]:
    instance = evidence.instance
    reporting = [trial for trial in trials if trial.reported_tokens is not None]
    if not reporting:
        message = "the engine does not report cached tokens: routing works, but hits cannot be checked or counted"
        yield Finding("hits", "warning", message, "cached_tokens_unreported", REMEDIES[instance.engine].cached_tokens)
        return
    compared = [trial for trial in reporting if trial.holders]
    wrong = [trial for trial in compared if trial.reported_tokens != trial.predicted_tokens]
    if not wrong:
        if compared:
            yield Finding("hits", "ok", f"a repeat hit {compared[0].predicted_tokens} tokens, as predicted")
        return
    worst = min(wrong, key=lambda trial: trial.reported_tokens or 0)
    message = (
        f"rank {worst.rank.dp_rank} reported {worst.reported_tokens} cached tokens "
        f"where its events promised {worst.predicted_tokens}"
    )
    if instance.hybrid:
        yield Finding("hits", "ok", f"{message}; on a hybrid model a match is an upper bound")
    else:
        fix = "check that kv_events names this engine's own ports, and that its cache is not being emptied"
        status: Status = "warning" if worst.reported_tokens else "failure"
        yield Finding("hits", status, message, "prediction_mismatch", fix, ranks_of(wrong))
