"""Cached tokens are predicted exactly past images: against a real vLLM's record, and against real prefix caches."""

import base64
import json
import random
import zlib
from itertools import chain, count, pairwise
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from msgspec.structs import replace

from coordinator.conductor.snapshot.file import SnapshotWriter, read_snapshot
from coordinator.conductor.snapshot.turn_dump import SavedTurns, dump_turn
from coordinator.conductor.state import ConductorState
from coordinator.config.schema import ModelConfig, Scheduling
from coordinator.core.blocks import block_hashes, pack_ids
from coordinator.core.content import MediaText
from coordinator.core.fleet import EventSource, Instance, Rank
from coordinator.core.placement import Outcome, PlacementRequest, PromptKeys
from coordinator.routing.body import JsonBody
from coordinator.routing.content import read_content
from coordinator.routing.request import RouteRequest
from coordinator.tokenizer.model import ModelTokenizer
from engine_adapters.apis import APIS
from engine_adapters.chat.dialects import dialect_name
from engine_adapters.events import Stored, decode_batch
from tests.conductor.test_conversations import B, Fleet

ROUTES = {"/v1/chat/completions": "chat", "/v1/messages": "messages", "/v1/responses": "responses"}


def test_every_cached_token_count_of_a_real_vllm_is_predicted(vectors, tmp_path):
    meta, *lines = map(json.loads, (vectors / "vllm_images.jsonl").read_text().splitlines())
    folder = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json"])
    tokenizer, size, rank = ModelTokenizer.load(ModelConfig(tokenizer=folder)), meta["block_size"], ("e", 0)
    ranks = (Rank(0, 0, EventSource("tcp://unused:1")),)
    instance = Instance(id="e", url="", model="m", ranks=ranks, block_size=size, version=meta["version"])
    instance = replace(instance, dialect=dialect_name("vllm", meta["version"]))

    def started(batches, now):
        state = ConductorState(Scheduling())
        state.set_fleet([instance], now)
        for batch in batches:
            state.apply_events(rank, decode_batch(batch).events, now)
        return state

    state, replayed, predicted, reported = started([], 0), [], [], []
    for now, line in zip(count(0, 10), lines):
        if line["kind"] == "restart":
            writer, turns = SnapshotWriter(tmp_path / "index"), []
            writer.add_turns([dump_turn(turn) for turn in state.index.conversations.turns.worth_saving()])
            writer.commit()
            read_snapshot(tmp_path / "index", turns)
            state = started(replayed, now)
            SavedTurns(turns).restore(state.index.ranks[rank].cache, state.index.conversations.turns)
            continue
        request = RouteRequest(ROUTES[line["path"]], JsonBody.of(line["body"]), "m")
        (prompt,) = tokenizer.encode(request.route, line["body"], instance.dialect)
        request.prompts, request.prompt_tokens = {instance.dialect: prompt}, prompt.tokens
        request.keys = (PromptKeys(instance.dialect, size, prompt.tokens, prompt.hashes(size)),)
        request.content = read_content(request.api, line["body"])
        predicted.append((line["case"], state.scheduler.place(now, request.for_scheduler(), now).cached_tokens))
        reported.append((line["case"], line["cached_tokens"]))
        for batch in map(base64.b64decode, line["events"]):
            replayed.append(batch)
            state.apply_events(rank, decode_batch(batch).events, now + 1)
        state.scheduler.release(now, Outcome(True, line["cached_tokens"], 1, line["prompt_tokens"]), now + 1)
        state.index.tick(rank, now + 9)
    assert len(reported) == 47 and predicted == reported


def text_ids(text):
    return [zlib.crc32(word.encode()) for word in text.split()]


def engine_ids(parts):
    """A number is an image, of as many tokens as its last three digits say. A word is a token."""
    return [each for part in parts for each in (text_ids(part) if type(part) is str else [part] * (part % 1000))]


class SeeingFleet(Fleet):
    """A message is a text or an image."""

    def request(self, messages, salt=None):
        parts = [{"image_url": {"url": str(part)}} if type(part) is int else part for part in messages]
        content = read_content(APIS["chat"], {"messages": [{"role": "assistant", "content": parts}]})
        edges = [-1, *(at for at, part in enumerate(messages) if type(part) is int), len(messages)]
        before, *after = (self.ours(engine_ids(messages[start + 1 : end])) for start, end in pairwise(edges))
        tokens = len(before) + sum(512 + len(ids) for ids in after)
        text = MediaText("", len(before), tuple(map(pack_ids, after)))
        keys = (PromptKeys("", B, tokens, block_hashes(before, B)),)
        return PlacementRequest("m", tokens, keys, "chat", salt=salt, content=content, media_text=(text,))

    def see(self, parts, **more):
        placement, cached = self.serve(parts, ids=engine_ids(parts), **more)
        return placement.cached_tokens, cached


_serials = count(1)


def words(number):
    return " ".join(f"w{next(_serials)}" for _ in range(number))


def image(tokens):
    return 1000 * next(_serials) + tokens


@pytest.mark.parametrize("seed", range(4))
def test_branches_at_any_point_among_images_of_any_length(seed):
    fleet, chance, hits = SeeingFleet(list, ranks=1, capacity_blocks=1500), random.Random(seed), 0

    def more():
        pairs = (
            [image(chance.randrange(B, 400)), words(chance.randrange(3 * B, 150))] for _ in range(chance.randrange(4))
        )
        return [words(chance.randrange(3 * B, 200)), *chain(*pairs)]

    chats = [[words(40), image(100), words(60)]]
    for _ in range(150):
        parts = list(chance.choice(chats[-12:]))
        if chance.random() < 0.6:
            del parts[chance.randrange(3, len(parts) + 1) :]
            if type(parts[-1]) is str and len(said := parts[-1].split()) > 3 * B:
                parts[-1] = " ".join(said[: chance.randrange(3 * B, len(said))])
        parts += more()
        predicted, cached = fleet.see(parts)
        assert predicted == cached
        chats.append(parts)
        hits += cached > 400
    assert hits > 50


def test_a_reply_that_the_rank_has_cached_counts():
    fleet, chat, reply = SeeingFleet(list, ranks=1), [image(100), words(60)], words(320)
    fleet.see(chat)
    stored, _ = fleet.caches[0].store(engine_ids([*chat, reply]))
    fleet.publish(0, Stored(stored.hashes, stored.parent, stored.tokens, B))
    assert fleet.see([*chat, reply, words(50)]) == (480, 480)


def test_another_image_and_another_tenant_find_nothing():
    fleet, first, text = SeeingFleet(list, ranks=1), image(100), words(300)
    fleet.see([first, text], salt="a")
    assert fleet.see([image(100), text], salt="a") == fleet.see([first, text], salt="b") == (0, 0)
    assert fleet.see([first, text, words(40)], salt="a") == (400, 400)


SAVED_CHAT = [" ".join(f"a{n}" for n in range(40)), 100, " ".join(f"b{n}" for n in range(300))]
TURNS_FORMAT_1 = Path(__file__).with_name("snapshot") / "turns-format-1.snapshot"
"""SAVED_CHAT as a turn with the salt "a". Never write it anew: it stands for the files that users have."""


def test_turns_of_format_1_are_still_matched_past_their_image():
    fleet, turns = SeeingFleet(list, ranks=1), []
    stored, _ = fleet.caches[0].store(engine_ids(SAVED_CHAT), salt="a")
    fleet.publish(0, Stored(stored.hashes, stored.parent, stored.tokens, B, salt="a"))
    read_snapshot(TURNS_FORMAT_1, turns)
    SavedTurns(turns).restore(fleet.state.index.ranks["e", 0].cache, fleet.memory.turns)
    shortened = [*SAVED_CHAT[:2], " ".join(SAVED_CHAT[2].split()[:200]), words(50)]
    assert fleet.see(shortened, salt="a") == (336, 336)


def test_where_our_ids_for_the_text_are_wrong_the_earlier_turn_is_still_matched_whole():
    fleet, chat = SeeingFleet(lambda ids: [each ^ (each % 7 == 0) for each in ids], ranks=1), [image(100), words(300)]
    fleet.see(chat)
    for _ in range(3):
        earlier = len(engine_ids(chat)) // B * B
        chat = [*chat, words(100), image(70), words(90)]
        assert fleet.see(chat) == (earlier, earlier)


def test_screenshots_of_one_size_with_hardly_any_text_between_them():
    fleet, chat = SeeingFleet(list, ranks=1), [words(50), *(each for _ in range(4) for each in (image(200), words(3)))]
    fleet.see(chat)
    assert fleet.see([*chat[:5], image(200), words(3)]) == (448, 448)


@pytest.mark.parametrize("changed", [0, 2])
def test_a_change_that_only_our_ids_show_ends_the_match(changed):
    fleet, chat = SeeingFleet(list, ranks=1), [words(160), image(96), words(160), image(96), words(160)]
    fleet.see(chat)
    word = text_ids(chat[changed])[40]
    fleet.ours = lambda ids: [7 if each == word else each for each in ids]
    placement, cached = fleet.serve(chat, ids=fleet.ours(engine_ids(chat)))
    assert placement.cached_tokens == cached == 128 * changed + 32
