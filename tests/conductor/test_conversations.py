"""Conversations are followed by their content, against ranks that are real prefix caches. A word is a token."""

import random
import zlib
from itertools import count

import pytest
from msgspec.structs import replace

from coordinator.conductor.conversations import turns
from coordinator.conductor.state import ConductorState
from coordinator.config.schema import Scheduling
from coordinator.core.blocks import block_hashes
from coordinator.core.fleet import EventSource, Instance, Rank
from coordinator.core.placement import Outcome, PlacementRequest, PromptKeys, Slice
from coordinator.routing.content import read_content
from engine_adapters.apis import APIS
from engine_adapters.events import Cleared, Removed, Stored
from tests.support.cache import PrefixCache

B = 16
_words = count()


def said(role, words=200):
    return {"role": role, "content": " ".join(f"{next(_words):07}" for _ in range(words))}


def extended(chat, words=100):
    return [*chat, said("assistant", 20), said("user", words)]


def ids_of(messages):
    return [zlib.crc32(word.encode()) for message in messages for word in message["content"].split()]


class Fleet:
    """`ours` turns the engine's ids into those that we would predict, or is None for no tokenizer."""

    def __init__(self, ours=None, ranks=4, capacity_blocks=4096, events=True, usage=True):
        self.ours, self.events, self.usage, self.now, self.keys = ours, events, usage, 0.0, count()
        self.caches = [PrefixCache(B, capacity_blocks) for _ in range(ranks)]
        members = tuple(Rank(n, n, EventSource("none") if events else None) for n in range(ranks))
        self.instance = Instance(
            id="e", url="e", model="m", ranks=members, block_size=B, capacity_tokens=capacity_blocks * B
        )
        self.state = ConductorState(Scheduling())
        self.state.set_fleet([self.instance], self.now)
        self.scheduler, self.memory = self.state.scheduler, self.state.index.conversations

    def request(self, messages, salt=None, **fields):
        content = read_content(APIS["chat"], {"messages": messages, **fields})
        if self.ours is None:
            return PlacementRequest("m", content.size(content.parts) // 4, (), "chat", salt=salt, content=content)
        ids = self.ours(ids_of(messages), fields)
        keys = (PromptKeys("", B, len(ids), block_hashes(ids, B)),)
        return PlacementRequest("m", len(ids), keys, "chat", salt=salt, content=content, complete_ids=True)

    def explain(self, messages, **fields):
        return self.scheduler.explain(self.request(messages, **fields), self.now)

    def publish(self, rank, *events):
        if self.events:
            self.state.apply_events(("e", rank), events, self.now)

    def serve(self, messages, salt=None, ids=None, avoid=(), **fields):
        """Returns the placement, and the tokens that the rank really had."""
        request = replace(self.request(messages, salt, **fields), avoid=avoid)
        placement = self.scheduler.place(key := next(self.keys), request, self.now)
        rank, ids = placement.rank[1], ids or ids_of(messages)
        cached = self.caches[rank].cached_tokens(ids, salt=salt)
        self.now += 0.02 + 1e-4 * (len(ids) - cached)
        stored, evicted = self.caches[rank].store(ids, salt=salt)
        self.publish(rank, Removed(evicted))
        if stored:
            self.publish(rank, Stored(stored.hashes, stored.parent, stored.tokens, B, salt=salt))
        self.scheduler.prefill_done(key, self.now)
        self.scheduler.release(key, Outcome(True, cached, 1, len(ids)) if self.usage else Outcome(True), self.now)
        self.now += 2
        self.state.index.tick(("e", rank), self.now)
        return placement, cached

    def blamed(self):
        return {each.feature: each.requests for each in self.memory.renderings.statuses(self.now)}


def right(ids, fields):
    return ids


def one_more(ids, fields):
    return [7, *ids]


def one_other(ids, fields):
    return [7, *ids[1:]]


@pytest.mark.parametrize("usage", [True, False])
@pytest.mark.parametrize("ours", [None, one_more, one_other, right])
def test_predictions_are_what_the_ranks_have_while_they_evict(ours, usage):
    fleet, chance = Fleet(ours, capacity_blocks=300, usage=usage), random.Random(1)
    chats, hits, losses = [[said("user", chance.randrange(200, 900))] for _ in range(24)], 0, 0
    for _ in range(200):
        number = chance.randrange(len(chats))
        most = max(cache.cached_tokens(ids_of(chats[number])) for cache in fleet.caches)
        placement, cached = fleet.serve(chats[number])
        assert (placement.cached_tokens, cached) == (most, most)
        if most:
            assert placement.reason == ("cache_hit" if ours is right else "content_match")
        hits, losses = hits + bool(most), losses + (placement.miss_cause == "evicted")
        chats[number] = extended(chats[number], chance.randrange(40, 200))
    assert hits > 50 and losses > 20
    assert bool(fleet.blamed()) == (ours in (one_more, one_other))


def test_it_is_forgotten_with_its_own_blocks_and_not_with_others():
    fleet = Fleet(ranks=1)
    older, newer = [said("user", 320)], [said("user", 320)]
    fleet.serve(older), fleet.serve(newer)
    fleet.publish(0, Removed(fleet.caches[0].hashes(ids_of(newer))))
    assert (fleet.explain(extended(older)).cached_tokens, fleet.explain(extended(newer)).cached_tokens) == (320, 0)
    fleet.publish(0, Cleared())
    after = fleet.explain(extended(older))
    assert (after.cached_tokens, after.reason, after.exact_miss_cause) == (0, "no_tokens", "cleared")


def test_a_rank_without_events_keeps_a_cache_s_worth():
    fleet, chat = Fleet(ranks=1, capacity_blocks=100, events=False), [said("user", 320)]
    fleet.serve(chat)
    assert fleet.explain(extended(chat)).cached_tokens == 320
    for _ in range(4):
        fleet.serve([said("user", 400)])
    assert fleet.explain(extended(chat)).cached_tokens == 0


def test_a_burst_follows_a_request_in_flight_unless_that_fails():
    fleet, chat = Fleet(), [said("user", 2000)]
    first = fleet.scheduler.place("first", fleet.request(chat), 0)
    second = fleet.explain(extended(chat))
    assert (second.rank, second.reason) == (first.rank, "content_match")
    fleet.scheduler.release("first", Outcome(False), 0)
    assert fleet.explain(extended(chat)).cached_tokens == 0


def test_under_overload_a_conversation_with_no_ids_counts_as_warm():
    fleet, chat = Fleet(ranks=1), [said("user", 12_000)]
    for words in (30, 2000, 100, 5000, 500, 900) * 2:
        fleet.serve([said("user", words)])
    fleet.serve(chat)
    for number in range(16):
        fleet.scheduler.place(("cold", number), fleet.request([said("user", 3000)]), fleet.now)
    deferred, _ = fleet.scheduler.deferred("m", fleet.now)
    assert fleet.scheduler.place("warm", fleet.request(extended(chat, 4000)), fleet.now) is None
    assert fleet.scheduler.deferred("m", fleet.now)[0] == deferred > 0
    fleet.scheduler.place("as long", fleet.request([said("user", 16_000)]), fleet.now)
    assert fleet.scheduler.deferred("m", fleet.now)[0] == deferred + 1


def test_nothing_crosses_tenants():
    fleet, chat = Fleet(), [said("user", 320)]
    fleet.serve(chat, salt="a", prompt_cache_key="k")
    reasons = [fleet.explain(extended(chat), salt=salt, prompt_cache_key="k").reason for salt in ("a", "b", None)]
    assert reasons == ["content_match", "no_tokens", "no_tokens"]


@pytest.mark.parametrize("events", [True, False])
def test_nothing_crosses_adapters(events):
    fleet, chat = Fleet(events=events), [said("user", 320)]
    fleet.serve(chat, prompt_cache_key="k")
    request = fleet.request(extended(chat), prompt_cache_key="k")
    found = [fleet.scheduler.explain(replace(request, adapter=name), fleet.now).reason for name in (None, "sql")]
    assert found == ["content_match", "no_tokens"]


@pytest.mark.parametrize("events", [True, False])
@pytest.mark.parametrize("ours", [None, one_more])
def test_sub_agents_with_one_system_prompt_each_return_to_their_own_rank(ours, events):
    fleet, system, homes = Fleet(ours, events=events), said("system", 320), {}
    chats = [[system, said("user", 1600)] for _ in range(12)]
    for number, chat in enumerate(chats):
        elsewhere = tuple(("e", rank) for rank in range(4) if rank != number % 4)
        homes[number] = fleet.serve(chat, avoid=elsewhere)[0].rank
    for _ in range(2):
        for number in homes:
            chats[number] = extended(chats[number])
            placement, cached = fleet.serve(chats[number])
            assert (placement.rank, placement.cached_tokens) == (homes[number], cached)


def test_a_cache_key_is_a_hint_that_gives_way_to_a_match_and_to_load():
    fleet, chat = Fleet(right), [said("user", 640)]
    home = fleet.serve([said("user")], prompt_cache_key="k")[0].rank
    for _ in range(4):
        placement = fleet.serve([said("user")], prompt_cache_key="k")[0]
        assert (placement.rank, placement.reason, placement.cached_tokens) == (home, "cache_key", 0)
    elsewhere = fleet.serve(chat)[0].rank
    assert home != elsewhere == fleet.explain(extended(chat), prompt_cache_key="k").rank
    for number in range(8):
        fleet.scheduler.place(("burst", number), fleet.request([said("user", 3000)], prompt_cache_key="k"), fleet.now)
    assert all(fleet.scheduler.rank_load(("e", rank), fleet.now).in_flight for rank in range(4))


def test_exact_ids_overrule_content_where_a_template_rewrites_the_past():
    fleet, chat = Fleet(lambda ids, fields: [fields["date"], *ids]), [said("user", 320)]
    fleet.serve(chat, ids=[1, *ids_of(chat)], date=1)
    assert fleet.explain(extended(chat), date=2).reason == "cold"


def test_less_is_expected_of_a_conversation_whose_past_the_engine_rewrites():
    fleet, chat = Fleet(), [said("user", 3200)]
    for date in range(2):
        fleet.serve(chat, ids=[date, *ids_of(chat)])
        chat = extended(chat)
    assert 0 < fleet.explain(chat).cached_tokens < 320


def test_a_past_that_is_rewritten_on_every_turn_is_never_promised_again_until_it_is_kept():
    fleet, chat, promised = Fleet(), [said("system", 640), said("user", 3200)], []
    for date in (0, 1, 2, 3, 4, 4, 4):
        ids = ids_of(chat)
        promised.append(fleet.serve(chat, ids=[*ids[:640], date, *ids[640:]])[0].cached_tokens)
        chat = extended(chat)
    assert all(500 < tokens < 800 for tokens in promised[2:6]) and promised[6] > 4000


def test_the_feature_that_only_wrong_requests_have_is_blamed(caplog):
    plain, nested = {"type": "function"}, {"type": "namespace"}
    fleet = Fleet(lambda ids, fields: [7, *ids] if nested in fields["tools"] else ids)
    for _ in range(3):
        fleet.serve([said("system"), said("user")], tools=[plain], reasoning_effort="low")
    assert fleet.blamed() == {}
    chat = [said("system"), said("user")]
    for _ in range(3):
        placement, _ = fleet.serve(chat, tools=[plain, nested], reasoning_effort="low")
        chat = extended(chat)
    assert (fleet.blamed(), placement.rendering_differs) == ({"namespace_tools": 3}, "namespace_tools")
    (line,) = caplog.messages
    assert "namespace_tools" in line and "401 tokens here and 400 there" in line and "at token 0" in line


def test_ids_that_have_been_wrong_are_not_sent_in_slices():
    def first_decision(ours):
        fleet = Fleet(ours, ranks=1)
        for words in (30, 2000, 100, 5000, 500, 9000) * 2:
            fleet.serve([said("user", words)])
        fleet.scheduler.place("long", replace(fleet.request([said("user", 30_000)]), sliceable=True), fleet.now)
        return [type(answer) for _, answer in fleet.scheduler.poll(fleet.now)], fleet.blamed()

    assert first_decision(right) == ([Slice], {})
    assert first_decision(one_more) == ([], {"chat_template": 12})


def test_memory_is_bounded_and_goes_with_its_rank(monkeypatch):
    monkeypatch.setattr(turns, "MAX_BYTES", 30_000)
    fleet, chat = Fleet(ranks=1), [said("user")]
    for _ in range(5):
        fleet.serve(chat := extended(chat))
    assert len(fleet.memory.turns) == 1
    for _ in range(40):
        fleet.serve([said("user")])
    assert 5 < len(fleet.memory.turns) < 15
    fleet.state.set_fleet([], fleet.now)
    assert len(fleet.memory.turns) == 0
