"""Answers the links' messages from the index and the scheduler."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from time import monotonic, time
from typing import Any, cast

from msgspec.structs import replace

from coordinator.conductor.events.health import stream_status
from coordinator.conductor.events.ingest import Ingest
from coordinator.conductor.events.rank_ingest import rank_name
from coordinator.conductor.server.fleet_sync import FleetSync
from coordinator.conductor.server.fleet_union import FleetUnion
from coordinator.conductor.server.link import ClientLink
from coordinator.conductor.server.replica_sync import ReplicaSync
from coordinator.conductor.server.replicas import Replicas
from coordinator.conductor.state import ConductorState
from coordinator.config.schema import Scheduling
from coordinator.core.allowances import Allowances
from coordinator.core.fleet import Instance, RankId
from coordinator.core.placement import Outcome, Placement, Refusal, Slice
from coordinator.ipc import conductor as m
from coordinator.ipc.channel import Call
from engine_adapters.events import Event

log = logging.getLogger(__name__)

TICK_SECONDS = 1.0
MAX_TICKETS_PER_LINK = 1 << 18
_STATUSES_AT_ONCE = 32
_PAUSES = {
    "failed": "its slices fail; check that it serves /v1/completions with token ids",
    "not_reused": "it computed slices again; its prefix cache may be off or too small, or its model may be hybrid",
}


class ConductorService:
    """Connects the conductor's state to its links, the engines' events and the clock."""

    def __init__(self, snapshot_file: Path | None = None) -> None:
        self._state = ConductorState(Scheduling())
        self.index, self.scheduler = self._state.index, self._state.scheduler
        self.ingest = Ingest(self.index, snapshot_file, self.scheduler.only_decodes)
        self.fleet_sync = FleetSync(self.index, self.ingest, self._apply_events)
        self.before_fleet_change: Callable[[set[str]], None] = lambda instance_ids: None
        self._stopped = False
        self._loop = asyncio.get_running_loop()
        self._fleets = FleetUnion()
        self.replicas = Replicas()
        self._replica_sync = ReplicaSync(self.replicas, snapshot_file)
        self._links: set[ClientLink] = set()
        self._front_ends: set[ClientLink] = set()
        self._layouts = m.Layouts({}, admits_claims=True)
        self._allowances = Allowances()
        self._block_size_changes = 0
        self._timer: asyncio.Handle | None = None
        self._paused_slices: set[str] = set()
        self._handlers: dict[type, Callable[[ClientLink, Any], object]] = {
            m.Hello: self._hello,
            m.Ping: lambda link, ping: link.send(m.Done(ping.id)),
            m.Place: self._place,
            m.SliceDone: self._slice_done,
            m.PrefillDone: lambda link, done: self.scheduler.prefill_done((link, done.ticket), monotonic()),
            m.Release: self._release,
            m.Announce: self._announce,
            m.Explain: self._explain,
            m.ResponseHeld: self._pass_notice,
            m.KeyUsed: self._pass_notice,
            m.Admit: self._admit,
            m.Settle: lambda link, settle: self._allowances.settle(link, settle.ticket, settle.tokens, monotonic()),
            m.HeldClaims: self._hold_claims,
            m.SetFleet: self._set_fleet,
            m.ReportLoad: lambda _, report: self.scheduler.report_load(report.loads, monotonic()),
            m.Resync: self._resync,
            m.GetStatus: self._get_status,
        }

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            try:
                if self._fleets.expire(monotonic()) or self._block_size_changes != self.index.block_size_changes:
                    self._fleet_changed()
                self._poll()
                self._warn_of_paused_slices()
                self._replica_sync.publish(monotonic())
                await self.fleet_sync.tick()
            except Exception:
                log.exception("periodic work failed")

    def stop(self) -> None:
        """Front ends move to a standby at once, and not after the last snapshot."""
        self._stopped = True
        for link in list(self._links):
            link.close()

    def receive(self, link: ClientLink, message: Any) -> None:
        try:
            self._handlers[type(message)](link, message)
        except Exception as error:
            log.exception("could not handle %s", type(message).__name__)
            if isinstance(message, m.Place):
                self._answer(link, message.ticket, Refusal("no_instance"))
            elif isinstance(message, Call):
                link.send(m.Done(message.id, f"the conductor failed: {error!r}"))
        self._poll()

    def link_closed(self, link: ClientLink) -> None:
        self._links.discard(link)
        self._front_ends.discard(link)
        self._allowances.drop(link)
        for ticket in list(link.tickets):
            try:
                self._release(link, m.Release(ticket, Outcome(succeeded=False)))
            except Exception:
                log.exception("could not release a closed link's request")
        if self._fleets.depart(link, monotonic()):
            self.replicas.depart(link, monotonic())
            self._fleet_changed()
        self._poll()

    def _hello(self, link: ClientLink, hello: m.Hello) -> None:
        if self._stopped:
            link.abort()
            return
        self._links.add(link)
        link.send(m.Welcome(hello.id))
        if hello.front_end:
            self._front_ends.add(link)
            link.send(self._layouts)

    def _place(self, link: ClientLink, place: m.Place) -> None:
        if len(link.tickets) >= MAX_TICKETS_PER_LINK:
            link.send(m.Refused(place.ticket, Refusal("queue_full")))
            return
        link.tickets.add(place.ticket)
        if (answer := self.scheduler.place((link, place.ticket), place.demand, monotonic())) is not None:
            self._answer(link, place.ticket, answer)

    def _slice_done(self, link: ClientLink, done: m.SliceDone) -> None:
        self.scheduler.slice_done((link, done.ticket), done.slice, done.outcome, monotonic())

    def _answer(self, link: ClientLink, ticket: int, answer: Placement | Refusal | Slice) -> None:
        if isinstance(answer, Placement):
            link.send(m.Placed(ticket, answer))
            self._flush_events(answer.rank)
        elif isinstance(answer, Slice):
            link.send(m.SendSlice(ticket, answer))
            self._flush_events(answer.rank)
        else:
            link.tickets.discard(ticket)
            link.send(m.Refused(ticket, answer))

    def _release(self, link: ClientLink, release: m.Release) -> None:
        link.tickets.discard(release.ticket)
        key = (link, release.ticket)
        # The conversation's next turn will look for this reply's last blocks.
        self._flush_events(self.scheduler.generating_rank(key))
        self.scheduler.release(key, release.outcome, monotonic())

    def _flush_events(self, rank: RankId | None) -> None:
        if rank is not None and (rank_ingest := self.ingest.by_rank.get(rank)) is not None:
            rank_ingest.subscription.flush()

    def _announce(self, link: ClientLink, news: m.Announce) -> None:
        if len(link.tickets) < MAX_TICKETS_PER_LINK:
            link.tickets.add(news.ticket)
            self.scheduler.announce((link, news.ticket), news.demand, news.placement, news.prefilled, monotonic())
            self._flush_events(news.placement.rank)

    def _explain(self, link: ClientLink, explain: m.Explain) -> None:
        link.send(m.Explained(explain.id, self.scheduler.explain(explain.demand, monotonic())))

    def _admit(self, link: ClientLink, admit: m.Admit) -> None:
        link.send(m.Admitted(admit.id, self._allowances.take(link, admit.ticket, admit.claim, monotonic())))

    def _hold_claims(self, link: ClientLink, held: m.HeldClaims) -> None:
        for ticket, claim in held.claims.items():
            self._allowances.hold(link, ticket, claim, monotonic())
        for team, (tokens_per_minute, spent) in held.spending.items():
            self._allowances.raise_spent(team, tokens_per_minute, spent, monotonic())

    def _pass_notice(self, link: ClientLink, notice: m.Notice) -> None:
        for other in self._front_ends:
            if other is not link:
                other.send(notice)

    def _set_fleet(self, link: ClientLink, fleet: m.SetFleet) -> None:
        self._fleets.set(link, fleet.instances)
        self.replicas.hear(link, fleet, monotonic())
        self._fleet_changed()

    def _resync(self, link: ClientLink, resync: m.Resync) -> None:
        if resync.rank not in self.index.ranks:
            link.send(m.Done(resync.id, f"there is no {rank_name(resync.rank)}"))
            return
        if resync.replay and (rank_ingest := self.ingest.by_rank.get(resync.rank)) is not None:
            rank_ingest.resync()
        else:
            self.index.drop(resync.rank)
        link.send(m.Done(resync.id))

    def _get_status(self, link: ClientLink, call: m.GetStatus) -> None:
        left = [(each, rank.dp_rank) for each in self.fleet_sync.instances.values() for rank in each.ranks][::-1]
        statuses: list[m.RankStatus] = []

        def step() -> bool:
            now = monotonic()
            for _ in range(min(len(left), _STATUSES_AT_ONCE)):
                instance, dp_rank = left.pop()
                rank = (instance.id, dp_rank)
                if (entry := self.index.ranks.get(rank)) is not None:
                    stream = stream_status(entry, self.ingest.by_rank.get(rank), now)
                    load = self.scheduler.rank_load(rank, now)
                    statuses.append(
                        m.RankStatus(
                            instance=instance.id, dp_rank=dp_rank, model=instance.model, stream=stream, load=load
                        )
                    )
            if not left:
                queued, shadow = self.scheduler.queue_length, self.scheduler.shadow_totals()
                working_sets, slices = self._state.working_sets(now), self.scheduler.slice_statuses(now)
                status = m.Status(call.id, statuses, queued, shadow, working_sets, slices)
                status.wrong_renderings = self.index.conversations.renderings.statuses(now)
                status.demands, status.teams = self.scheduler.demands(now), self.scheduler.teams(now)
                link.send(status)
            return bool(left) and link.is_open

        self.ingest.run_sliced(step)

    def _apply_events(self, rank: RankId, events: Iterable[Event]) -> None:
        stored = self._state.apply_events(rank, events, monotonic())
        if self._block_size_changes != self.index.block_size_changes:
            self._tell_of_fleet()
        if stored:
            self._poll()

    def _fleet_changed(self) -> None:
        self.scheduler.configure(self.replicas.scheduling)
        self._replica_sync.publish(monotonic())
        union = self.replicas.with_cordons(self._fleets.union())
        instances = [instance for instance in union if instance.ranks and instance.block_size > 0]
        self.before_fleet_change({instance.id for instance in instances})
        self.fleet_sync.set_fleet(instances, monotonic())
        self._tell_of_fleet()

    def _tell_of_fleet(self) -> None:
        self._block_size_changes = self.index.block_size_changes
        instances = list(self.fleet_sync.instances.values())
        self._state.set_fleet(map(_by_our_clock, instances), monotonic())
        prefilling = [instance for instance in instances if instance.role != "decode"]
        up = {instance.model for instance in prefilling if instance.state != "down"}
        models: dict[str, set[tuple[str, int]]] = {}
        for instance in prefilling:
            if instance.state != "down" or instance.model not in up:
                models.setdefault(instance.model, set()).add((instance.dialect, self.index.block_size(instance.id)))
        serving: dict[str, list[RankId]] = {}
        for instance in instances:
            if instance.state == "serving":
                serving.setdefault(instance.model, []).extend((instance.id, rank.dp_rank) for rank in instance.ranks)
        layouts = m.Layouts({model: sorted(pairs) for model, pairs in models.items()}, serving, admits_claims=True)
        if layouts != self._layouts:
            self._layouts = layouts
            for link in self._front_ends:
                link.send(layouts)
        self._poll()

    def _poll(self) -> None:
        try:
            for key, answer in self.scheduler.poll(monotonic()):
                self._answer(*cast(tuple[ClientLink, int], key), answer)
            when = self._state.new_timer()
        except Exception:
            log.exception("could not serve the queue")
            return
        if when is not None:
            if self._timer is not None:
                self._timer.cancel()
            # The loop's timers have steps of a millisecond, and one that rounds to zero would spin until it is due.
            wait_seconds = when - monotonic()
            self._timer = self._loop.call_later(max(wait_seconds, 0.001) if wait_seconds > 0 else 0, self._fire, when)

    def _fire(self, when: float) -> None:
        self._state.timer_fired(when)
        self._poll()

    def _warn_of_paused_slices(self) -> None:
        paused = {each.instance: each.paused for each in self.scheduler.slice_statuses(monotonic()) if each.paused}
        for instance in paused.keys() - self._paused_slices:
            log.warning("%s: long prompts are sent whole for a while, since %s", instance, _PAUSES[paused[instance]])
        self._paused_slices = set(paused)


def _by_our_clock(instance: Instance) -> Instance:
    if instance.drain_ends is None:
        return instance
    return replace(instance, drain_ends=instance.drain_ends - time() + monotonic())
