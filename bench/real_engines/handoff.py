"""A real prefill instance hands its KV cache to a real decode instance."""

from bench.real_engines.cache import ask_and_count
from bench.real_engines.client import new_text, request_body, send, streamed
from bench.real_engines.engines import BLOCK_SIZE, CHAT
from bench.real_engines.fleet import Setup, require

PROMPT_TOKENS = 5 * BLOCK_SIZE
OUTPUT_TOKENS = 8


def check_handoff(setup: Setup) -> str:
    """A pair gives one engine's text, though its decode instance does not compute the prompt."""
    prefill, decode = setup.engines
    moved_tokens = 0
    for route in setup.routes:
        for stream in (False, True):
            body = request_body(route, new_text(PROMPT_TOKENS), "The first shop", OUTPUT_TOKENS)
            body = streamed(route, body) if stream else body
            counted = ask_and_count(setup.serving, route, body)
            reply, expected = counted.reply, send(setup.family.one_rank.url, route, body)
            require(expected.text and reply.text == expected.text, f"{route}: {reply.text!r}, not {expected.text!r}")
            by_prefill = counted.computed_tokens.get((prefill.id, reply.rank), 0)
            by_decode = counted.computed_tokens[decode.id, 0]
            require(by_prefill >= reply.prompt_tokens - 1 and by_decode < BLOCK_SIZE, f"no KV was moved: {counted}")
            moved_tokens += reply.prompt_tokens - by_decode
    return f"one engine's text on {len(setup.routes)} routes, streamed and not; {moved_tokens} tokens of KV moved"


def check_choices(setup: Setup) -> str:
    """A request for two choices is answered or refused without a hand-off, and the pair still works afterwards."""
    body = request_body(CHAT, new_text(PROMPT_TOKENS), max_tokens=4)
    prefill = setup.engines[0]
    before = prefill.computed_tokens()
    reply = send(setup.serving.url, CHAT, body | {"n": 2, "temperature": 1})
    # vLLM would answer after a hand-off too, but keep the prefill instance's blocks until their lease ends.
    require(prefill.computed_tokens() - before < BLOCK_SIZE, f"it was handed off: {reply}")
    answered = reply.succeeded and len(reply.documents[0]["choices"]) == 2
    require(answered or reply.status == 400, f"neither two choices nor a refusal: {reply}")
    setup.serving.ask(CHAT, body)
    return "two choices came" if answered else f"refused: {reply.documents[0]['error']['message']}"
