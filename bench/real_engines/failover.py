"""A real engine, or each half of a pair, dies in the middle of a reply on every route."""

import threading
from concurrent.futures import ThreadPoolExecutor

from bench.real_engines.client import Json, Reply, new_text, request_body, send, streamed
from bench.real_engines.engines import BLOCK_SIZE, CHAT, COMPLETIONS, GENERATE, RESPONSES
from bench.real_engines.fleet import Serving, Setup, require, serve

OUTPUT_TOKENS = 80
KILL_AFTER_EVENTS = 12


def _story(route: str) -> Json:
    """A request whose reply runs to its limit, with a prompt that is worth a hand-off."""
    opening = (
        "Once upon a time, a lighthouse keeper"
        if route in (COMPLETIONS, GENERATE, RESPONSES)
        else "Write a long story."
    )
    return streamed(route, request_body(route, new_text(4 * BLOCK_SIZE), opening, OUTPUT_TOKENS))


def _require_undisturbed(reply: Reply, expected: Reply) -> None:
    require(reply.succeeded, f"a stream broke: {reply}")
    # SGLang stops two tokens short of max_output_tokens. A continued response runs to the limit.
    shortfall = expected.usage.get("output_tokens") == OUTPUT_TOKENS - 2
    text = reply.text[: len(expected.text)] if reply.route == RESPONSES and shortfall else reply.text
    require(text == expected.text, f"the text on {reply.route} differs:\n{reply.text!r}\n{expected.text!r}")
    require(reply.prompt_tokens == expected.prompt_tokens, f"wrong usage: {reply}")
    if reply.route in (COMPLETIONS, CHAT):
        require(len({document["id"] for document in reply.documents}) == 1, f"the id changed: {reply}")
        require(reply.usage["completion_tokens"] == expected.usage["completion_tokens"], f"wrong usage: {reply}")


def _stream_while_killing(serving: Serving, bodies: dict[str, Json]) -> list[Reply]:
    """Starts the streams on all engines but the last, and kills those engines once every stream is under way."""
    *victims, spare = serving.engines
    under_way = {route: threading.Event() for route in bodies}

    def note(reply: Reply) -> None:
        if len(reply.documents) >= KILL_AFTER_EVENTS:
            under_way[reply.route].set()

    serving.admin("POST", f"/instances/{spare.id}/cordon")
    with ThreadPoolExecutor(len(bodies) + 1) as pool:
        streams = {route: pool.submit(send, serving.url, route, body, on_event=note) for route, body in bodies.items()}
        for route, stream in streams.items():
            stream.add_done_callback(lambda _, route=route: under_way[route].set())
        for event in under_way.values():
            event.wait()
        serving.admin("POST", f"/instances/{spare.id}/uncordon")
        victims[0].kill()
        # Behind a pair, this request meets a dead prefill instance and a live decode instance.
        serving.ask(CHAT, request_body(CHAT, new_text(4 * BLOCK_SIZE)))
        victims[-1].kill()
        return [stream.result() for stream in streams.values()]


def check_failover(setup: Setup) -> str:
    """Streams survive `kill -9` of their engine, or of each half of their pair, with an undisturbed run's text."""
    spare = setup.family.one_rank
    bodies = {route: _story(route) for route in setup.routes}
    with serve(*setup.engines, spare) as serving:
        replies = _stream_while_killing(serving, bodies)
        continued = serving.metric("kv_coordinator_continued_streams_total")
    with ThreadPoolExecutor(len(bodies)) as pool:
        undisturbed = list(pool.map(lambda route: send(spare.url, route, bodies[route]), bodies))
    for reply, expected in zip(replies, undisturbed, strict=True):
        _require_undisturbed(reply, expected)
    require(continued == len(bodies), f"{continued:.0f} of {len(bodies)} streams were open when their engine died")
    return f"streams on {len(bodies)} routes ended on another engine, with the text of an undisturbed run"
