"""Tokenizing a piece at a time gives what tokenizing the whole gives, and does only the new work."""

import random
import sys
import tracemalloc

import pytest
import xxhash

from coordinator.core.blocks import pack_ids
from coordinator.tokenizer import incremental, prompt
from coordinator.tokenizer.backend import TokenizerBackend
from coordinator.tokenizer.cache import PieceCache
from coordinator.tokenizer.incremental import PIECE_CHARS, IncrementalEncoder
from coordinator.tokenizer.model import ModelTokenizer
from coordinator.tokenizer.prompt import no_pause
from engine_adapters.chat.dialects import DIALECTS, WORKER_DIALECT, dialect_name
from engine_adapters.chat.splitting import safe_splitter
from tests.tokenizer.families import FAMILIES, family_renderer, hard_text, prose


@pytest.fixture(scope="module", params=[*FAMILIES, "smol", "dsv4"])
def renderer(request):
    name = request.param
    return family_renderer(name) if name in FAMILIES else request.getfixturevalue(f"{name}_renderer")


@pytest.fixture(scope="module")
def backend(renderer):
    return TokenizerBackend(renderer)


def naive_hashes(ids, block_size):
    blocks = (ids[at : at + block_size] for at in range(0, len(ids) - block_size + 1, block_size))
    packed = (b"".join(token.to_bytes(4, "little") for token in block) for block in blocks)
    return b"".join(xxhash.xxh3_64_intdigest(block, seed=1337).to_bytes(8, "little") for block in packed)


def next_history(rng, history):
    """Mostly a new turn; sometimes an edited, extended, shortened or dropped one."""
    history = [dict(message) for message in history[-12:]]
    message, move = rng.choice(history), rng.randrange(8)
    cut = rng.randint(0, len(message["content"]))
    if move == 0:
        message["content"] = message["content"][:cut] + hard_text(rng, 1) + message["content"][cut:]
    elif move == 1:
        message["content"] = message["content"][:cut]
    elif move == 2:
        history[-1]["content"] += hard_text(rng, 2)
    elif move == 3:
        del history[rng.randint(1, len(history)) :]
    else:
        history.append({"role": rng.choice(["user", "assistant"]), "content": hard_text(rng, rng.randrange(40))})
    return history


@pytest.mark.parametrize(("piece_chars", "cache_bytes"), [(1, 1 << 22), (24, 60_000)])
def test_random_histories_agree_with_whole_prompts(renderer, backend, piece_chars, cache_bytes):
    rng = random.Random(piece_chars)
    cache = PieceCache(cache_bytes)
    encoder = IncrementalEncoder(backend, safe_splitter(renderer.tokenizer, renderer.markers), cache, piece_chars)
    histories = [[{"role": "system", "content": hard_text(rng, 30)}, {"role": "user", "content": ""}]] * 3
    reused_chars = 0
    for _ in range(150):
        which = rng.randrange(3)
        histories[which] = history = next_history(rng, histories[which])
        if rng.random() < 0.3:
            text, special = "".join(message["content"] for message in history), rng.random() < 0.5
            (rendered,) = renderer.render("completions", {"prompt": text, "add_special_tokens": special})
            expected = renderer.tokenizer.encode(text, add_special_tokens=special).ids
        else:
            (rendered,) = renderer.render("chat", {"messages": history}, rng.choice(list(DIALECTS)))
            expected = renderer.ids(rendered)
        plan = encoder.plan(rendered)
        reused_chars += plan.cached_chars
        found = encoder.finish(plan, remember=rng.random() < 0.9, pause=no_pause)
        assert found.token_ids() == expected
        assert found.tokens == len(expected)
        for block_size in rng.sample([1, 3, 16, 64], 2):
            assert found.hashes(block_size) == naive_hashes(expected, block_size)
        assert cache.used_bytes <= cache_bytes
    assert reused_chars > 0


def test_fastokens_agrees_on_text_that_the_start_up_check_has_not_seen(renderer, backend):
    rng = random.Random(7)
    for _ in range(1000):
        stray = chr(rng.choice([rng.randrange(0x3000), rng.randrange(0xE000, 0x110000)]))
        text = hard_text(rng, 5) + rng.choice([stray, "'ſ"]) + hard_text(rng, 5)
        assert backend.encode([text]) == [pack_ids(renderer.segment_ids(text))], ascii(text)


def test_without_fastokens_the_ids_are_the_same(smol, smol_renderer, monkeypatch):
    pytest.importorskip("fastokens")
    monkeypatch.setitem(sys.modules, "fastokens", None)
    slow = ModelTokenizer(smol_renderer)
    assert (smol.backend, slow.backend) == ("fastokens", "tokenizers")
    text = prose(1, 5000)
    assert slow.encode_continuation(text) == smol.encode_continuation(text) == smol_renderer.encode_text(text)


def test_fastokens_is_left_out_where_it_disagrees(smol_renderer, monkeypatch):
    fastokens = pytest.importorskip("fastokens")
    other = fastokens.Tokenizer.from_json_str(family_renderer("llama3").definition)
    monkeypatch.setattr(fastokens, "Tokenizer", type("Wrong", (), {"from_json_str": staticmethod(lambda _: other)}))
    assert TokenizerBackend(smol_renderer).name == "tokenizers"


@pytest.mark.parametrize("route", ["chat", "completions"])
@pytest.mark.parametrize("model", ["smol", "dsv4"])
def test_a_follow_up_tokenizes_and_hashes_only_its_end(route, model, request, monkeypatch):
    tokenizer = request.getfixturevalue(model)
    work = {"chars": 0, "ids": 0}
    encode, hash_blocks = TokenizerBackend.encode, prompt.packed_block_hashes

    def counted_encode(self, texts):
        work["chars"] += sum(map(len, texts))
        return encode(self, texts)

    def counted_hashes(packed, block_size):
        work["ids"] += len(packed) // 4
        return hash_blocks(packed, block_size)

    def send(texts):
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        body = {"messages": messages} if route == "chat" else {"prompt": "".join(texts)}
        work.update(chars=0, ids=0)
        tokenizer.encode(route, body, WORKER_DIALECT)[0].hashes(16)

    monkeypatch.setattr(TokenizerBackend, "encode", counted_encode)
    monkeypatch.setattr(prompt, "packed_block_hashes", counted_hashes)
    history = [prose(f"{route}{n}", 20_000) for n in range(5)]
    send(history)
    assert work["chars"] >= 100_000
    send([*history, "ok", prose("new", 2000)])
    assert 2000 <= work["chars"] < 2000 + PIECE_CHARS + 200
    assert 0 < work["ids"] < 1500


def test_the_caches_stay_within_their_bytes(smol_renderer):
    tokenizer = ModelTokenizer(smol_renderer, cache_bytes=400_000, recent_bytes=100_000)
    tracemalloc.start()
    try:
        for n in range(60):
            tokenizer.encode("completions", {"prompt": prose(n, 10_000)}, WORKER_DIALECT)[0].hashes(1 + n % 3)
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 400_000 < tokenizer.cached_bytes <= 500_000
    assert held_bytes < 550_000


def test_a_huge_prompt_does_not_push_the_others_out(smol_renderer):
    splitter = safe_splitter(smol_renderer.tokenizer, smol_renderer.markers)
    encoder = IncrementalEncoder(TokenizerBackend(smol_renderer), splitter, PieceCache(200_000))
    small, huge = (smol_renderer.render("completions", {"prompt": prose(n, n)})[0] for n in (10_000, 500_000))
    for rendered in (small, huge):
        encoder.finish(encoder.plan(rendered), True, no_pause)
    assert encoder.plan(small).cached_chars > 8000


def test_any_range_of_a_long_prompts_ids_is_that_of_the_whole(smol, monkeypatch):
    monkeypatch.setattr("coordinator.tokenizer.prompt._COPIED_WHOLE_TOKENS", 0)
    (found,) = smol.encode("completions", {"prompt": prose(3, 6000)}, WORKER_DIALECT)
    ids, places = found.packed_ids(), range(0, found.tokens + 200, 97)
    assert len(found.pieces) > 4
    for start in places:
        assert [found.packed_range(start, stop) for stop in places] == [ids[4 * start : 4 * stop] for stop in places]


@pytest.mark.parametrize(
    ("limit", "rest"),
    [("LONGEST_PIECE_BYTES", "=" * 40_000), ("LONGEST_PIECE_BYTES", "ก" * 4000), ("MOST_NEW_TOKENS", "1,2 " * 30_000)],
    ids=["no safe cut", "no safe cut in wide text", "too many tokens"],
)
def test_text_past_a_limit_is_only_estimated(smol, monkeypatch, limit, rest):
    monkeypatch.setattr(incremental, limit, 10_000)
    text = prose(2, 5000) + rest
    (found,) = smol.encode("completions", {"prompt": text}, WORKER_DIALECT)
    ids = found.token_ids()
    assert not found.complete
    assert found.tokens > len(ids) > 500
    assert ids[:500] == smol.encode_continuation(text[:5000])[:500]


def test_ids_that_stop_at_the_limit_just_before_the_end_are_not_taken_for_the_whole(smol, monkeypatch):
    monkeypatch.setattr(incremental, "MOST_NEW_TOKENS", 10_000)
    (found,) = smol.encode("completions", {"prompt": "3,4 " * 10_000}, WORKER_DIALECT)
    assert not found.complete and found.tokens > len(found.token_ids())


def test_typed_markers_that_sglang_spells_out_are_cached_too(dsv4, dsv4_renderer):
    reply = {"role": "assistant", "content": "<think>Hm.</think>" + prose("typed", 160_000)}
    body = {"messages": [{"role": "user", "content": "q"}, reply, {"role": "user", "content": "r"}]}
    first, second = (dsv4.encode("chat", body, dialect_name("sglang", "1.0.1"))[0] for _ in range(2))
    assert first.token_ids() == second.token_ids()
    assert dsv4_renderer.tokenizer.token_to_id("<think>") not in first.token_ids()
    assert reply["content"] in dsv4_renderer.decode(first.token_ids())
    assert len(first.pieces) > 15
    assert first.pieces[:-1] == second.pieces[:-1]
