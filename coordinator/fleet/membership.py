"""Who is in the fleet and in what state. It has no sockets and no clock.

Each instance belongs to a source: the config file, the admin API, or a named dynamic one. A source either calls
`set_source` with all that it wants, or `add`, `drain` and `remove` for one instance at a time.
"""

from collections.abc import Callable, Iterable

import msgspec

from coordinator.config.errors import ConfigError, quoted
from coordinator.config.schema import MAX_BLOCK_TOKENS, Config
from coordinator.config.urls import base_url, instance_id
from coordinator.core.fleet import Instance
from coordinator.core.overrides import CORDON, DRAIN, INSTANCE_KINDS, LABELS, TRAFFIC_SHARE, Override, Overrides
from coordinator.core.records import RankActivity
from coordinator.fleet.breaker import Breaker
from coordinator.fleet.member import Member, Wanted
from coordinator.fleet.resolve import resolve
from coordinator.fleet.shares import BadShare, check_shares
from coordinator.fleet.view import FleetView, build_view
from engine_adapters.discovery.facts import EngineFacts

CONFIG_SOURCE = "config"
ADMIN_SOURCE = "admin"
MAX_MEMBERS = 10_000
MAX_LOST = 100
_LARGEST_FACTS = {"block_size": MAX_BLOCK_TOKENS, "capacity_tokens": 1 << 40, "max_model_len": 1 << 40}


class Conflict(ValueError):
    """An instance cannot be added, because its id or URL is taken or the fleet is full."""


class Membership:
    """The instances of the fleet, from all sources, by id."""

    def __init__(self, config: Config, on_change: Callable[[], None] = lambda: None) -> None:
        self.members: dict[str, Member] = {}
        self.lost: dict[str, str | None] = {}
        """The model of each instance that was removed without draining, as when a worker's link breaks."""
        self.overrides = Overrides()
        """Call `changed` after setting one."""
        self._ended_drains: dict[str, float | None] = {}
        """By id, the end of each gradual drain that is over here, though other replicas may still be at it."""
        self._by_url: dict[str, Member] = {}
        self._on_change = on_change
        self._view: FleetView | None = None
        self.configure(config)

    def view(self) -> FleetView:
        if self._view is None:
            self._view = build_view(self.config, self.members.values())
        return self._view

    def changed(self) -> None:
        """To be called after any change to a member."""
        self._spare_last_instances()
        self._view = None
        self._on_change()

    def check_config(self, config: Config) -> None:
        """Raises ConfigError if the file's traffic shares do not fit with those that were given in other ways."""
        for model in config.models:
            listed = {instance_id(instance): instance for instance in model.instances}
            staying = [one for one in self.members.values() if one.source != CONFIG_SOURCE or one.id in listed]
            changes = {
                name: instance.traffic_share
                for name, instance in listed.items()
                if name not in self.members
                or self.members[name].wanted.instance.traffic_share != instance.traffic_share
            }
            name = model.name or next((one.model for one in staying if one.id in listed), None)
            try:
                check_shares(staying, name, changes)
            except BadShare as fault:
                raise ConfigError(str(fault)) from None

    def configure(self, config: Config) -> None:
        self.config = config
        listed = [Wanted(instance, model.name, model) for model in config.models for instance in model.instances]
        self.set_source(CONFIG_SOURCE, listed)

    def set_source(self, source: str, wanted: Iterable[Wanted]) -> list[str]:
        """Adds, updates and drains until the source has just these. Returns why any of them was left out."""
        by_id = {instance_id(one.instance): one for one in wanted}
        for member in list(self.members.values()):
            if member.source == source and member.id not in by_id:
                self._drain(member)
        refusals = []
        # Shares that fall go first, to make room for those that rise.
        for one in by_id.values() if source == CONFIG_SOURCE else sorted(by_id.values(), key=self._raises_share):
            try:
                self._put(source, one, may_update=True)
            except (Conflict, BadShare) as conflict:
                refusals.append(str(conflict))
        self.changed()
        return refusals

    def add(self, source: str, wanted: Wanted) -> Member:
        """Raises BadShare, or Conflict if the id or the URL is taken. Adding an instance that is draining keeps it."""
        member = self._put(source, wanted, may_update=False)
        self.changed()
        return member

    def drain(self, member: Member) -> None:
        """It takes no new requests, and is removed when its open ones have ended."""
        self._drain(member)
        self.changed()

    def drain_gradually(self, member: Member, ends: float, now: float) -> None:
        """It takes no new conversations, and is drained at the Unix time `ends`."""
        self._override(member, DRAIN, ends, now)

    def end_drains(self, now: float) -> None:
        for member in list(self.members.values()):
            if member.drain_ends is not None and member.drain_ends <= now and not member.draining:
                self._ended_drains[member.id] = member.drain_ends
                self.drain(member)

    def remove(self, member: Member) -> None:
        if not member.draining and len(self.lost) < MAX_LOST:
            self.lost[member.id] = member.model
        self._remove(member)
        self.changed()

    def cordon(self, member: Member, cordoned: bool, now: float) -> None:
        """Uncordoning also ends a gradual drain, and accepts an engine that has come back under another name."""
        if not cordoned:
            member.accept_names()
            self.overrides.withdraw(DRAIN, member.id)
        self._override(member, CORDON, cordoned or None, now)

    def set_share(self, member: Member, share: float | None, now: float) -> None:
        """Raises BadShare."""
        check_shares(self.members.values(), member.model, {member.id: share})
        self._override(member, TRAFFIC_SHARE, (share, member.wanted.instance.traffic_share), now)

    def set_labels(self, member: Member, labels: dict[str, str], now: float) -> None:
        self._override(member, LABELS, (labels, member.wanted.instance.labels), now)

    def merge_overrides(self, entries: Iterable[Override]) -> None:
        """Takes in what was changed through other replicas, or before this one started."""
        news = self.overrides.merge(entries)
        for entry in news:
            if entry.kind == DRAIN and entry.value is None:
                self._ended_drains.pop(entry.target, None)
            if entry.kind in INSTANCE_KINDS and (member := self.members.get(entry.target)):
                member.take_overrides(self.overrides)
                if entry.kind == CORDON and not member.cordoned:
                    member.accept_names()
        if news:
            self.changed()

    def discovered(self, member: Member, facts: EngineFacts) -> None:
        _forget_absurd_sizes(facts)
        member.facts = facts
        before = member.resolution
        self._resolve(member)
        if before is None or member.resolution != before:
            self.changed()

    def observe(self, activity: Iterable[RankActivity], now: float) -> None:
        failing: set[Member] = set()
        for one in activity:
            if (member := self.members.get(one.rank[0])) is None:
                continue
            if one.open:
                member.liveness.in_use_at = now
            if one.flowing or one.succeeded:
                member.liveness.progressed_at = now
            if one.succeeded or one.failed:
                member.breaker.record(one.rank[1], one.succeeded, one.failed, one.failed_last)
            if one.failed:
                failing.add(member)
        for member in failing:
            if member.resolution and member.breaker.judge(member.dp_ranks, now, self.config.health):
                self.changed()

    def _put(self, source: str, wanted: Wanted, may_update: bool) -> Member:
        name, url = instance_id(wanted.instance), base_url(wanted.instance.url)
        member, twin = self.members.get(name), self._by_url.get(url)
        for other in filter(None, (member, twin)):
            own = other.source == source and other is member and may_update
            taken_back = other is member and other.is_leaving and not may_update
            if not (own or other.draining or taken_back or (source == CONFIG_SOURCE and may_update)):
                raise Conflict(f"instance {quoted(other.id)} already has this id or URL (source: {other.source})")
        if member is None and len(self.members) >= MAX_MEMBERS:
            raise Conflict(f"the fleet already has {MAX_MEMBERS} instances")
        if source != CONFIG_SOURCE and (member is None or not may_update or self._raises_share(wanted)):
            model = wanted.model or (member.model if member else None)
            check_shares(self.members.values(), model, {name: wanted.instance.traffic_share})
        self._withdraw_outdated(member, wanted, may_update)
        if twin is not None and twin is not member:
            self._drain(twin)
        if member is not None and base_url(member.wanted.instance.url) != url:
            self._remove(member)
            member = None
        if member is None:
            member = self.members[name] = Member(name, source, wanted)
        self._by_url[url] = member
        self.lost.pop(name, None)
        if member.wanted.model != wanted.model:
            member.accepted_names = ()
        member.source, member.wanted = source, wanted
        member.take_overrides(self.overrides)
        member.draining = member.drain_ends is not None and self._ended_drains.get(name) == member.drain_ends
        self._resolve(member)
        return member

    def _raises_share(self, wanted: Wanted) -> bool:
        member, share = self.members.get(instance_id(wanted.instance)), wanted.instance.traffic_share
        if member is None or member.draining:
            return bool(share)
        return share != member.wanted.instance.traffic_share and (share or 0) > (member.traffic_share or 0)

    def _withdraw_outdated(self, member: Member | None, wanted: Wanted, may_update: bool) -> None:
        """Ends the overrides that this later word from an instance's source replaces."""
        name, new = instance_id(wanted.instance), wanted.instance
        if member is None:
            outdated = [DRAIN] if self._ended_drains.pop(name, None) or not may_update else []
        elif base_url((old := member.wanted.instance).url) != base_url(new.url):
            outdated = list(INSTANCE_KINDS)
        else:
            changed = {TRAFFIC_SHARE: old.traffic_share != new.traffic_share, LABELS: old.labels != new.labels}
            outdated = [kind for kind in changed if changed[kind]] + ([] if may_update else [DRAIN])
        for kind in outdated:
            self.overrides.withdraw(kind, name)

    def _override(self, member: Member, kind: str, value: object, now: float) -> None:
        self.overrides.set(kind, member.id, value, now)
        member.take_overrides(self.overrides)
        self.changed()

    def _drain(self, member: Member) -> None:
        member.draining = True
        if member.resolution is None:
            self._remove(member)

    def _remove(self, member: Member) -> None:
        url = base_url(member.wanted.instance.url)
        if self._by_url.get(url) is member:
            del self._by_url[url]
        if self.members.get(member.id) is member:
            del self.members[member.id]
            if self.overrides.get(DRAIN, member.id, float) is None:
                self._ended_drains.pop(member.id, None)

    def _resolve(self, member: Member) -> None:
        if member.facts is None:
            return
        ranks_before = member.dp_ranks
        model = member.wanted.model or self._model_for(member, member.facts.served_names or ())
        if model is None:
            member.error = "it does not tell which model it serves; give the model a name (--model)"
            return
        resolution = resolve(member.wanted.instance, member.facts, model)
        if fault := _wire_fault(resolution.instance):
            member.resolution, member.error = None, f"what it says of itself cannot be used: {fault}"
            return
        member.resolution = resolution
        if not member.serves_another_model or self._peer_serves_the_same(member):
            member.accept_names()
        if member.dp_ranks != ranks_before:
            member.breaker = Breaker()

    def _peer_serves_the_same(self, member: Member) -> bool:
        """In a rollout that changes the engines' own name for the model, only the first has to be accepted."""
        peers = (other for other in self.members.values() if other is not member and other.model == member.model)
        return any(member.served_names[0] in peer.accepted_names for peer in peers)

    def _model_for(self, member: Member, served: tuple[str, ...]) -> str | None:
        """Clients may know the model by another name than the engine does, so a newcomer follows its peers."""
        named = [model.name for model in self.config.models if model.name]
        if configured := next((name for name in served if name in named), None):
            return configured
        if member.source != CONFIG_SOURCE:
            peers = [other for other in self.members.values() if other is not member and other.model]
            for peer in peers:
                if served and peer.wanted.model and peer.facts and served[0] in (peer.facts.served_names or ()):
                    return peer.model
            if not served and len(known := {*named, *(peer.model for peer in peers)}) == 1:
                return known.pop()
        return served[0] if served else member.model

    def _spare_last_instances(self) -> None:
        """Errors may be the requests' own fault, so they never leave a role with nothing in service."""
        tripped = [one for one in self.members.values() if one.breaker.whole.is_open and one.state == "tripped"]
        if not tripped:
            return
        served = {_duty(member) for member in self.members.values() if member.state == "serving"}
        for member in sorted(tripped, key=_likely_harm):
            if _duty(member) not in served and member.liveness.state == "up":
                member.breaker.whole.close()
                member.breaker.whole.trips = 0
                served.add(_duty(member))


def _forget_absurd_sizes(facts: EngineFacts) -> None:
    for name, largest in _LARGEST_FACTS.items():
        if (getattr(facts, name) or 0) > largest:
            setattr(facts, name, None)
            facts.origins.pop(name, None)
            facts.warnings.append(f"it reports a {name} of more than {largest}, which is ignored")


def _wire_fault(instance: Instance) -> str | None:
    """The whole fleet travels in one message, so one instance that cannot be sent would take down all the others."""
    try:
        msgspec.msgpack.decode(msgspec.msgpack.encode(instance), type=Instance)
    except (OverflowError, UnicodeError, TypeError, msgspec.MsgspecError) as error:
        return str(error)
    return None


def _likely_harm(member: Member) -> tuple[int, float]:
    """The fewest trips come first, and among those the one that served until most recently."""
    circuit = member.breaker.whole
    return circuit.trips, -(circuit.probe_at or 0.0)


def _duty(member: Member) -> tuple[str, ...]:
    """Instances with the same duty can stand in for each other."""
    assert member.resolution is not None
    instance = member.resolution.instance
    pairing = () if instance.role == "mixed" else (instance.handoff, instance.group)
    return (instance.model, instance.role, *pairing)
