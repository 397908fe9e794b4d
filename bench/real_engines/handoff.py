"""A real prefill instance hands its KV cache to a real decode instance."""

import itertools

from bench.real_engines.cache import Counted, ask_and_count
from bench.real_engines.client import Json, new_text, request_body, send, streamed
from bench.real_engines.engines import BLOCK_SIZE, CHAT, COMPLETIONS
from bench.real_engines.fleet import Serving, Setup, require, serve

PROMPT_TOKENS = 5 * BLOCK_SIZE
OUTPUT_TOKENS = 8
WARM_UP_TOKENS = (12, 24, 96, 12, 48, 24) * 6
"""No prefill instance is skipped before 32 prefills have been timed."""


def _ask_for_same_text(setup: Setup, serving: Serving, route: str, body: Json) -> Counted:
    counted = ask_and_count(serving, route, body)
    text, expected = counted.reply.text, send(setup.family.one_rank.url, route, body).text
    require(expected and text == expected, f"{route}: {text!r}, not {expected!r}")
    return counted


def check_handoff(setup: Setup) -> str:
    """A pair gives one engine's text, though its decode instance does not compute the prompt."""
    prefill, decode = setup.engines
    moved_tokens = 0
    with serve(prefill, decode, scheduler={"skip_prefill": False}) as serving:
        for route, stream in itertools.product(setup.routes, (False, True)):
            body = request_body(route, new_text(PROMPT_TOKENS), "The first shop", OUTPUT_TOKENS)
            counted = _ask_for_same_text(setup, serving, route, streamed(route, body) if stream else body)
            prompt_tokens = counted.reply.prompt_tokens
            by_prefill = counted.computed_tokens.get((prefill.id, counted.reply.rank), 0)
            by_decode = counted.computed_tokens[decode.id, 0]
            require(by_prefill >= prompt_tokens - 1 and by_decode < BLOCK_SIZE, f"no KV was moved: {counted}")
            moved_tokens += prompt_tokens - by_decode
    return f"one engine's text on {len(setup.routes)} routes, streamed and not; {moved_tokens} tokens of KV moved"


def check_skipped_prefill(setup: Setup) -> str:
    """A short prompt goes to the decode instance alone, and gets one engine's text."""
    prefill, decode = setup.engines
    with serve(prefill, decode) as serving:
        for tokens in WARM_UP_TOKENS:
            serving.ask(COMPLETIONS, streamed(COMPLETIONS, request_body(COMPLETIONS, new_text(tokens))))
        for route in setup.routes:
            counted = _ask_for_same_text(setup, serving, route, request_body(route, new_text(1), "Shop", OUTPUT_TOKENS))
            alone = counted.reply.instance == decode.id and not counted.computed_tokens[prefill.id, 0]
            require(alone, f"the prefill instance was not skipped: {counted}")
    return f"the decode instance alone gave one engine's text on {len(setup.routes)} routes"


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
