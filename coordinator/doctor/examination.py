"""Gathers evidence through a running supervisor, so that what is tried is what serves real requests."""

import asyncio
import itertools
import json
import random
import time

from coordinator.core.fleet import Instance, RankId
from coordinator.doctor.diagnosis import TRIPPED_FIX, diagnose
from coordinator.doctor.evidence import Evidence, SliceTrial, Trial
from coordinator.doctor.findings import Finding, InstanceFindings, Report, report_of
from coordinator.doctor.rendering_diagnosis import check_renderings
from coordinator.doctor.slice_diagnosis import why_never_sliced
from coordinator.fleet.member import Member
from coordinator.ipc.conductor import StreamStatus
from coordinator.ipc.front_end import ExplainReply, ExplainRequest, Probe, Probed
from coordinator.supervisor.runtime import Runtime

PROBE_SECONDS = 60.0
EVENTS_SECONDS = 5.0
STRAGGLER_SECONDS = 0.3
INSTANCES_AT_ONCE = 16
LEAST_PROMPT_TOKENS = 600
"""Enough for one block of 512, in case the block size that we were told is wrong."""

_WORDS = (
    *("the", "and", "of", "to", "in", "is", "it", "on", "we", "you", "was", "for", "are", "with", "they", "be"),
    *("at", "one", "have", "this", "from", "or", "had", "by", "but", "what", "all", "can", "out", "up", "how", "if"),
)
"""One token each in any common vocabulary."""


async def examine(runtime: Runtime) -> Report:
    members = list(runtime.membership.members.values())
    if not members:
        return _fleet_failure("no instance is configured", "no_instances", "pass --engine URL or --config FILE")
    if await runtime.conductors.status() is None:
        return _fleet_failure("no conductor answers", "conductor_down", "check conductor.urls and conductor.api_key")
    await runtime.settle(members, PROBE_SECONDS)
    turns = asyncio.Semaphore(INSTANCES_AT_ONCE)

    async def in_turn(member: Member) -> InstanceFindings:
        async with turns:
            return await _examine_member(runtime, member)

    return report_of(await asyncio.gather(*map(in_turn, members)))


def _fleet_failure(message: str, cause: str, fix: str) -> Report:
    return report_of([InstanceFindings("fleet", "all instances", [Finding("fleet", "failure", message, cause, fix)])])


async def _examine_member(runtime: Runtime, member: Member) -> InstanceFindings:
    instance = member.published()
    if member.state == "sleeping":
        asleep = Finding("engine", "failure", "it is asleep, and takes no requests", "unreachable", "wake it")
        return InstanceFindings(member.id, "not examined", [asleep])
    if instance is None or member.facts is None or instance.state in ("down", "tripped"):
        fix = TRIPPED_FIX if member.state == "tripped" else "start the engine, or correct its url, api_key or ca_file"
        message = f"it is {member.state}: {member.error or 'its requests have been failing'}"
        return InstanceFindings(member.id, "not examined", [Finding("engine", "failure", message, "unreachable", fix)])
    evidence = Evidence(instance, member.wanted.instance, member.facts, member.tokens, _plan(runtime, instance))
    trials = _Trials(runtime, instance, evidence.trials)
    await trials.run()
    evidence.slicing_is_on = runtime.config.scheduler.slice_prefill
    if evidence.slicing_is_on and why_never_sliced(evidence) is None:
        evidence.slice_trial = await trials.try_slice()
    description = f"{instance.model}, {instance.engine} {instance.version or 'of unknown version'}, {instance.role}"
    status = await runtime.conductors.status()
    wrong = [each for each in status.wrong_renderings if each.instance == instance.id] if status else []
    return InstanceFindings(member.id, description, diagnose(evidence) + check_renderings(wrong))


def _plan(runtime: Runtime, instance: Instance) -> list[Trial]:
    partners: list[RankId | None] = [None]
    if instance.role != "mixed":
        partners = [
            (other.id, rank.dp_rank)
            for other in runtime.membership.view().instances.values()
            if (other.model, other.handoff, other.group) == (instance.model, instance.handoff, instance.group)
            and other.role not in ("mixed", instance.role)
            and other.state == "serving"
            for rank in other.ranks
            if rank.available
        ]
    pairs = zip(instance.ranks, itertools.cycle(partners), strict=False)
    return [Trial(rank, _new_prompt(instance, 2 * instance.block_size + 8), partner) for rank, partner in pairs]


def _new_prompt(instance: Instance, wanted_tokens: int) -> bytes:
    tokens = min(max(wanted_tokens, LEAST_PROMPT_TOKENS), (instance.max_model_len or 1 << 30) * 7 // 8)
    prompt = " ".join(random.SystemRandom().choices(_WORDS, k=tokens))
    return json.dumps({"model": instance.model, "prompt": prompt, "max_tokens": 2}).encode()


class _Trials:
    def __init__(self, runtime: Runtime, instance: Instance, trials: list[Trial]) -> None:
        self._runtime = runtime
        self._instance = instance
        self._trials = trials

    async def run(self) -> None:
        before = await self._streams()
        # One at a time, and repeated in the opposite order: an engine that ignores pins and takes its ranks in turn
        # cannot then be right by chance.
        for trial in reversed(self._trials):
            trial.first = await self._send(trial)
        if self._instance.role == "decode":
            return
        answered = [trial for trial in self._trials if not trial.error]
        deadline = time.monotonic() + EVENTS_SECONDS
        for trial in answered:
            while not await self._look_up(trial) and time.monotonic() < deadline:
                await asyncio.sleep(0.1)
        # A prompt that was prefilled in chunks is announced in several batches.
        await asyncio.sleep(STRAGGLER_SECONDS)
        for trial in answered:
            trial.predicted_tokens = await self._look_up(trial)
            trial.repeat = await self._send(trial)
        await asyncio.sleep(STRAGGLER_SECONDS)
        after = await self._streams()
        for trial in answered:
            await self._look_up(trial)
            trial.stream = after.get(trial.rank.dp_rank)
            trial.new_blocks = _blocks_heard(trial.stream) - _blocks_heard(before.get(trial.rank.dp_rank))

    async def try_slice(self) -> SliceTrial | None:
        """On one rank whose repeated prompt hit. None if there is none, or if the context is too short to tell."""
        instance = self._instance
        if (sound := next((each for each in self._trials if each.reported_tokens and each.stream), None)) is None:
            return None
        block_size = (sound.stream and sound.stream.block_size) or instance.block_size
        whole = Trial(sound.rank, _new_prompt(instance, 4 * block_size), sound.partner)
        call = ExplainRequest(0, whole.body, token_ids=True, only_instance=instance.id)
        reply = await self._runtime.front_ends.ask_one(call, ExplainReply, PROBE_SECONDS)
        ids = (reply and reply.document.get("token_ids")) or []
        tokens = len(ids) * 3 // 4 // block_size * block_size
        if tokens < 2 * block_size:
            return None
        # As the scheduler's slices do, this goes to a prefill instance alone, with no hand-off.
        body = json.dumps({"model": instance.model, "prompt": ids[:tokens], "max_tokens": 1}).encode()
        trial = SliceTrial(sound.rank.dp_rank, block_size, tokens, await self._send(Trial(sound.rank, body)))
        if not trial.sent_slice.error:
            trial.sent_whole = await self._send(whole)
        return trial

    async def _send(self, trial: Trial) -> Probed:
        own = (self._instance.id, trial.rank.dp_rank)
        ranks = (trial.partner, own) if self._instance.role == "decode" and trial.partner else (own, trial.partner)
        call = Probe(0, trial.body, *ranks, PROBE_SECONDS)
        reply = await self._runtime.front_ends.ask_one(call, Probed, PROBE_SECONDS + 5)
        return reply or Probed(0, "no front end answered")

    async def _look_up(self, trial: Trial) -> int:
        """Notes which ranks hold the prompt, and returns the longest match."""
        call = ExplainRequest(0, trial.body, only_instance=self._instance.id)
        reply = await self._runtime.front_ends.ask_one(call, ExplainReply, PROBE_SECONDS)
        candidates = reply.document.get("candidates", ()) if reply else ()
        matches = {each["dp_rank"]: each["cached_tokens"] for each in candidates if not each["approximate"]}
        # With very small blocks, a few tokens can match another prompt by chance.
        least = reply.document.get("prompt_tokens", 0) // 4 if reply else 0
        matches = {rank: tokens for rank, tokens in matches.items() if tokens > least}
        trial.holders |= matches.keys()
        return int(max(matches.values(), default=0))

    async def _streams(self) -> dict[int, StreamStatus]:
        status = await self._runtime.conductors.status()
        ranks = status.ranks if status else []
        return {rank.dp_rank: rank.stream for rank in ranks if rank.instance == self._instance.id}


def _blocks_heard(stream: StreamStatus | None) -> int:
    return sum(stream.events.get(kind, 0) for kind in ("stored", "unplaced")) if stream else 0
