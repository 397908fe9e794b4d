"""The checks of an instance's event streams."""

from collections.abc import Iterable, Iterator

from coordinator.doctor.evidence import Evidence, Trial
from coordinator.doctor.findings import Finding, Status, rank_names
from engine_adapters.remedies import REMEDIES


def ranks_of(trials: Iterable[Trial]) -> tuple[int, ...]:
    return tuple(trial.rank.dp_rank for trial in trials)


def _port_setting(evidence: Evidence, rank: int, replay: bool = False) -> str | None:
    """The key that gave a rank its port, if any did. A range's port wins over the endpoint's."""
    settings = evidence.settings.kv_events
    for index, span in enumerate(settings.ranks):
        if span.first <= rank <= span.last and (span.replay_port if replay else span.port):
            return f"kv_events.ranks[{index}].{'replay_port' if replay else 'port'}"
    if replay:
        return "kv_events.replay_endpoint" if settings.replay_endpoint else None
    return "kv_events.endpoint" if settings.endpoint else None


def _keys_to_mend(evidence: Evidence, trials: list[Trial], replay: bool = False) -> str:
    default = "kv_events.replay_endpoint" if replay else "kv_events.endpoint"
    return " and ".join(dict.fromkeys(_port_setting(evidence, rank, replay) or default for rank in ranks_of(trials)))


def check_events(evidence: Evidence, trials: list[Trial]) -> Iterator[Finding]:
    turn_on = REMEDIES[evidence.instance.engine].events
    if not evidence.settings.kv_events.enabled:
        message = "kv_events.enabled is false, so the index is approximate"
        yield Finding("events", "failure", message, "events_off", f"remove that setting, and {turn_on}")
        return
    heard = set().union(*(trial.holders for trial in trials))
    if not heard and evidence.facts.publishers == {}:
        yield Finding("events", "failure", "KV events are off: the engine publishes none", "events_off", turn_on)
        return
    unreachable = [trial for trial in trials if not (trial.stream and trial.stream.connected)]
    unreachable = [trial for trial in unreachable if trial.rank.dp_rank not in heard]
    if unreachable:
        yield _unreachable(evidence, unreachable, everywhere=len(unreachable) == len(trials))
    # Where pins are ignored, a rank may have had no prompt to announce, and a prompt may have gone to a silent rank.
    strayed = any(trial.holders - {trial.rank.dp_rank} for trial in trials)
    silent = [trial for trial in trials if not trial.holders and trial not in unreachable and not strayed]
    if silent:
        yield _silent(evidence, silent)
    if heard:
        yield Finding("events", "ok", f"{rank_names(heard)} announced the probe's blocks")


def _unreachable(evidence: Evidence, trials: list[Trial], everywhere: bool) -> Finding:
    first, ranks = trials[0], ranks_of(trials)
    endpoint = first.rank.events.endpoint if first.rank.events else "any known port"
    problem = f" ({first.stream.problem})" if first.stream and first.stream.problem else ""
    message = f"no events from {rank_names(ranks)}: nothing publishes at {endpoint}{problem}"
    told = (evidence.facts.publishers or {}).get(first.rank.dp_rank)
    if told is not None and not endpoint.endswith(f":{told.events.port}"):
        key, rank, port = _keys_to_mend(evidence, [first]), first.rank.dp_rank, told.events.port
        fix = f"remove {key}, or correct it: the engine says that it publishes on port {port}"
        fix += f" for rank {rank}, so the base is {port - rank}" if rank else ""
        return Finding("events", "failure", f"wrong port; {message}", "wrong_port", fix, ranks)
    if not everywhere:
        fix = "open those ports; if the ranks run on other hosts, name the hosts in kv_events.ranks"
        return Finding("events", "failure", f"some ranks are unreachable; {message}", "ranks_unreachable", fix, ranks)
    if told is not None:
        fix = (
            "open the port, and give --kv-events-config an endpoint with * in it, without which the engine connects out"
        )
        return Finding("events", "failure", message, "ranks_unreachable", fix, ranks)
    keys = _keys_to_mend(evidence, trials)
    fix = f"{REMEDIES[evidence.instance.engine].events}; if it has that, set {keys} to the port given there"
    if any(_port_setting(evidence, rank) for rank in ranks):
        return Finding("events", "failure", f"wrong port, or events are off; {message}", "wrong_port", fix, ranks)
    return Finding("events", "failure", f"events are off, or on another port; {message}", "events_off", fix, ranks)


def _silent(evidence: Evidence, trials: list[Trial]) -> Finding:
    ranks, keys = ranks_of(trials), _keys_to_mend(evidence, trials)
    if not any(trial.new_blocks for trial in trials):
        message = f"{rank_names(ranks)} announced nothing for a new prompt, although something listens on the port"
        fix = f"check {keys}: it must be this engine's event port, not its replay port or another program's"
        return Finding("events", "failure", message, "wrong_port", fix, ranks)
    message = f"{rank_names(ranks)} announced blocks, but not those of the probe as we tokenize it"
    if evidence.tokens.compared:
        fix = f"check {keys}: it must be this engine's event port, not another engine's"
        return Finding("events", "failure", message, "wrong_port", fix, ranks)
    fix = "pass --tokenizer with the name or folder that the engine loads"
    return Finding("events", "failure", f"wrong tokenizer: {message}", "wrong_tokenizer", fix, ranks)


def check_block_size(evidence: Evidence, trials: list[Trial]) -> Iterator[Finding]:
    announced = next((trial.stream.block_size for trial in trials if trial.holders and trial.stream), None)
    actual, configured = announced or evidence.facts.block_size, evidence.settings.block_size
    if actual and configured and configured != actual:
        # Events correct the setting; without them it is used as it stands.
        status: Status = "warning" if announced else "failure"
        message = f"wrong block size: block_size is {configured}, but the engine's blocks have {actual} tokens"
        yield Finding("block_size", status, message, "wrong_block_size", f"set block_size: {actual}, or remove it")
    elif announced:
        yield Finding("block_size", "ok", f"{announced} tokens")


def check_replay(evidence: Evidence, trials: list[Trial]) -> Iterator[Finding]:
    live = [trial for trial in trials if trial.stream and trial.stream.connected and trial.holders]
    if without := [trial for trial in live if not (trial.stream and trial.stream.replay_works)]:
        source = without[0].rank.events
        where = f"no answer from {source.replay_endpoint}" if source and source.replay_endpoint else "it is off"
        message = f"no replay on {rank_names(ranks_of(without))} ({where}): a lost event empties the rank's index"
        fix = f"{REMEDIES[evidence.instance.engine].replay}; check {_keys_to_mend(evidence, without, replay=True)}"
        yield Finding("replay", "warning", message, "no_replay", fix, ranks_of(without))
    elif live:
        yield Finding("replay", "ok", f"{rank_names(ranks_of(live))} answered")
