"""Streams that a real engine's reasoning parser and tool parser take apart, cut or killed in each of their parts."""

import asyncio
import contextlib
from collections import Counter

from bench.chaos.cuts.model import ROUTES, Script, request_for
from bench.chaos.cuts.sdk_reader import STREAM_ERRORS, Malformed, Reply, SdkReader
from bench.chaos.cuts.sweep import WHOLE_SCRIPT, CutReport, cut_engine, follows
from bench.real_engines.engines import RealEngine
from bench.real_engines.fleet import CheckFailed, Serving, Setup, require, serve
from bench.real_engines.install import MODEL, install_reasoning_model

_LONG = (
    "The build broke after the last change to the parser, so the first step is to find out which test fails, "
    "and the second is to read the code that it covers before anything else is changed."
)
_LONG_PATH = "src/server/handlers/users/settings/profile/avatar/upload/resize/filters/sharpen/kernel/weights/table.py"
KILLED_IN = {
    "reasoning": Script(_LONG, "Let me look.", ["a.py"]),
    "text": Script("I need a file.", _LONG, ["a.py"]),
    "a tool call": Script("I need a file.", "Let me look.", [_LONG_PATH]),
}
"""Each has one long part, which they all reach at about the same token."""
KILL_AFTER_CHARS = len(_LONG) * 4 // 5
"""Of the long reasoning. By then the tool call of the third has begun, and has not ended."""
WITH_GRAMMAR = (
    Script("I need a file.", '{"path": "a.py"}', has_grammar=True),
    Script("I need a file.", paths=["a.py"], has_grammar=True),
)


def check_cuts(setup: Setup) -> str:
    """A stream with reasoning, text and two tool calls is cut between each two kinds of event, on the chat APIs."""
    return _summary(_cut(setup, WHOLE_SCRIPT))


def check_grammar_cuts(setup: Setup) -> str:
    """The same for a reply with a JSON schema, which may be refused once its text has begun, and a required call."""
    report = _cut(setup, *WITH_GRAMMAR)
    return f"{_summary(report)}; {report.replies['refused']} more were cut in their JSON, and ended with that reason"


def _cut(setup: Setup, *scripts: Script) -> CutReport:
    engine = setup.family.with_parsers
    report = asyncio.run(cut_engine(engine.url, MODEL, install_reasoning_model(), scripts, everywhere=False))
    require(not report.failures, "\n".join([str(dict(report.replies)), *report.failures[:10]]))
    require(report.continued, "no stream was continued")
    return report


def _summary(report: CutReport) -> str:
    return f"{report.replies['right']} cut streams equal the uncut one; {report.continued} of them were continued"


def check_parsed_failover(setup: Setup) -> str:
    """Streams survive `kill -9` of their engine in their reasoning, their text and a tool call."""
    victim = setup.family.engine_class(parsers=True)
    setup.callback(victim.stop)
    spare = setup.family.with_parsers
    with serve(setup.enter_context(victim), spare) as serving:
        try:
            replies = asyncio.run(_read_while_killing(serving, victim, spare))
        except (Malformed, *STREAM_ERRORS) as error:
            raise CheckFailed(f"a stream broke: {error}") from None
        continued = serving.metric("kv_coordinator_continued_streams_total")
    for (route, part), (reply, undisturbed) in replies.items():
        require(follows(undisturbed, KILLED_IN[part]), f"the model did not follow its examples: {undisturbed}")
        require(reply == undisturbed, f"killed in {part}, {route} differs:\n{reply}\n{undisturbed}")
    require(continued == len(replies), f"{continued:.0f} of {len(replies)} streams were open when their engine died")
    return f"{len(replies)} streams, killed in {', '.join(KILLED_IN)} on {len(ROUTES)} APIs, equal an undisturbed run"


async def _read_while_killing(
    serving: Serving, victim: RealEngine, spare: RealEngine
) -> dict[tuple[str, str], tuple[Reply, Reply]]:
    """By route and part, the reply that the client got, and one straight from the spare engine."""
    bodies = {
        (route, part): request_for(route, MODEL, script) for route in ROUTES for part, script in KILLED_IN.items()
    }
    received: Counter[tuple[str, str, str]] = Counter()

    async def read(reader: SdkReader, route: str, part: str) -> Reply:
        def note(kind: str, piece: str) -> None:
            received[route, part, kind] += len(piece)

        return await reader.read(route, bodies[route, part], on_piece=note)

    async with (
        contextlib.aclosing(SdkReader(serving.url)) as front,
        contextlib.aclosing(SdkReader(spare.url)) as direct,
    ):
        serving.admin("POST", f"/instances/{spare.id}/cordon")
        # With the prompts cached, the streams run in step.
        for part in KILLED_IN:
            serving.ask(ROUTES[0], bodies[ROUTES[0], part] | {"max_tokens": 1})
        streams = asyncio.gather(*(read(front, *key) for key in bodies))
        while not streams.done() and min(received[r, "reasoning", "reasoning"] for r in ROUTES) < KILL_AFTER_CHARS:
            await asyncio.sleep(0.01)
        serving.admin("POST", f"/instances/{spare.id}/uncordon")
        victim.kill()
        for route in ROUTES:
            require(0 < received[route, "text", "text"] < len(_LONG), f"the kill missed the text on {route}")
            has_all_text = received[route, "a tool call", "text"] >= len(KILLED_IN["a tool call"].text)
            require(has_all_text, f"the kill came before the tool call on {route}")
        replies = await streams
        undisturbed = await asyncio.gather(*(direct.read(route, body) for (route, _), body in bodies.items()))
    return dict(zip(bodies, zip(replies, undisturbed, strict=True), strict=True))
