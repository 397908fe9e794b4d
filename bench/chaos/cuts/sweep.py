"""Sends each request once for each point at which it is cut, and compares the reply with an undisturbed one."""

import asyncio
import contextlib
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import yaml

from bench.chaos.cuts.cutter import CUT_HEADER, cutter, serving
from bench.chaos.cuts.model import CHAT, ROUTES, Json, Script, request_for, write_reasoning_model
from bench.chaos.cuts.sdk_reader import STREAM_ERRORS, Malformed, Reply, SdkReader
from bench.chaos.cuts.stand_in import MODEL, StandIn
from coordinator.demo.launch import Server, free_ports, local_url
from coordinator.proxy.http import sse

WHOLE_SCRIPT = Script("I need two files.", "Let me look.", ["a.py", "docs/b.md"])
SCRIPTS = (
    WHOLE_SCRIPT,
    Script("The user wants\n\n a file.", paths=["a.py"]),
    Script("No tool is needed.", "Since 1 < 2,\n\n    it holds."),
    Script(text="Let me look.", paths=["a.py"]),
    Script(paths=["a.py", "b.py"]),
)
SECOND_CUTS = (1, 3, 12)
"""Every third request has its continuation cut too, after one of these numbers of events."""
CLIENTS = 8


@dataclass
class CutReport:
    """`replies` counts those that were right, wrong and lost, and those refused for a cut in their JSON."""

    replies: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)
    continued: int = 0
    """The others were cut before the client had had anything, and started again."""


async def cut_stand_in(smollm2: Path, scripts: Sequence[Script] = SCRIPTS, everywhere: bool = True) -> CutReport:
    with tempfile.TemporaryDirectory() as folder:
        model_folder = write_reasoning_model(smollm2, Path(folder))
        async with serving(StandIn(model_folder).handle) as url:
            return await cut_engine(url, MODEL, model_folder, scripts, everywhere)


async def cut_engine(url: str, model: str, folder: Path, scripts: Sequence[Script], everywhere: bool) -> CutReport:
    """Cuts after every event, or only once between each two kinds of event. The one engine poses as two."""
    report, turns = CutReport(), asyncio.Semaphore(CLIENTS)

    async def judge(route: str, body: Json, cuts: str, expected: Reply) -> None:
        try:
            async with turns:
                found: Reply | Exception = await reader.read(route, body, {CUT_HEADER: cuts})
            verdict = "right" if agrees(found, expected, cuts) else "wrong"
        except (Malformed, *STREAM_ERRORS) as error:
            verdict, found = "wrong" if isinstance(error, Malformed) else "lost", error
            if not expected.calls and "part of its structured output had been sent" in str(error):
                verdict = "refused"
        report.replies[verdict] += 1
        if verdict in ("wrong", "lost"):
            report.failures.append(f"{route} cut after {cuts} is {verdict}: {found}; expected {expected}")

    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=900)) as session,
        cut_fleet(session, url, model, folder) as (front_url, admin_url),
        contextlib.aclosing(SdkReader(front_url)) as reader,
    ):
        for script in scripts:
            for route in ROUTES:
                body = request_for(route, model, script)
                try:
                    if not follows(expected := await reader.read(route, body), script):
                        raise Malformed(f"it does not follow its script: {expected}")
                except (Malformed, *STREAM_ERRORS) as error:
                    report.failures.append(f"{route} is wrong with no cut: {error}")
                    continue
                points = _cut_points(await _kinds_of_events(session, url, route, body), everywhere)
                cuts = [f"{at},{SECOND_CUTS[n // 3 % 3]}" if n % 3 == 2 else str(at) for n, at in enumerate(points)]
                await asyncio.gather(*(judge(route, body, each, expected) for each in cuts))
        async with session.get(f"{admin_url}/metrics") as reply:
            _, found, rest = (await reply.text()).partition('continued_streams_total{result="continued"} ')
        report.continued = int(float(rest.split()[0])) if found else 0
    return report


def follows(reply: Reply, script: Script) -> bool:
    """Parsers differ in the white space that they leave beside a mark, and a grammar moves that of a text."""
    has_text = reply.text.strip() == script.text
    if script.has_grammar:
        has_text = "".join(reply.text.split()) == "".join(script.text.split())
    return has_text and (reply.reasoning.strip(), reply.calls) == (script.reasoning, script.calls)


def agrees(found: Reply, expected: Reply, cuts: str) -> bool:
    """The text before a cut is tokenized again, and by itself its end may make one token more or fewer."""
    is_counted = abs(found.output_tokens - expected.output_tokens) <= len(cuts.split(","))
    return is_counted and found._replace(output_tokens=expected.output_tokens) == expected


@contextlib.asynccontextmanager
async def cut_fleet(
    session: aiohttp.ClientSession, engine_url: str, model: str, folder: Path
) -> AsyncIterator[tuple[str, str]]:
    """A coordinator that reaches the engine through two cutters. Yields its URL and its admin URL."""
    port, admin_port = free_ports(), free_ports()
    async with contextlib.AsyncExitStack() as stack:
        urls = [await stack.enter_async_context(serving(cutter(session, engine_url))) for _ in range(2)]
        instances = [{"url": url, "kv_events": {"enabled": False}} for url in urls]
        config = {
            "listen": {"port": port, "processes": 1},
            "admin": {"port": admin_port},
            # Every request fails at least once, which must not take the instances out.
            "health": {"breaker_failures": 1_000_000, "timeout_seconds": 60},
            "logging": {"requests": False},
            "models": [{"name": model, "tokenizer": str(folder), "instances": instances}],
        }
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "fleet.yaml")
        file.write_text(yaml.safe_dump(config))
        server = stack.enter_context(Server.module("coordinator", "serve", "--config", file))
        try:
            async with asyncio.timeout(180):
                while not await _is_ready(session, local_url(admin_port), model):
                    await asyncio.sleep(0.2)
        except TimeoutError:
            raise RuntimeError(f"serve did not get ready:\n{server.output()[-4000:]}") from None
        yield local_url(port), local_url(admin_port)


async def _is_ready(session: aiohttp.ClientSession, admin_url: str, model: str) -> bool:
    with contextlib.suppress(aiohttp.ClientError):
        (await session.get(f"{admin_url}/readyz", raise_for_status=True)).release()
        async with session.get(f"{admin_url}/instances", raise_for_status=True) as reply:
            states = [(each["state"], each["token_source"]) for each in (await reply.json())["instances"]]
        async with session.post(f"{admin_url}/explain", json={"model": model, "prompt": "Hi"}) as reply:
            is_placed = (await reply.json()).get("reason") not in (None, "no_tokens", "no_conductor")
        return is_placed and states == [("serving", "local")] * 2
    return False


async def _kinds_of_events(session: aiohttp.ClientSession, url: str, route: str, body: Json) -> list[object]:
    streamed = {"stream": True} | ({"stream_options": {"include_usage": True}} if route == CHAT else {})
    async with session.post(url + route, json=body | streamed, raise_for_status=True) as reply:
        return [_kind(sse.payload(event)) for event in sse.each_event(await reply.read())]


def _kind(event: Json) -> object:
    match event:
        case {"choices": [{"delta": {"tool_calls": [call, *_]}}]}:
            return "call", call["index"], bool(call.get("id"))
        case {"choices": [choice]}:
            return *(key for key, value in choice["delta"].items() if value), choice.get("finish_reason")
        case {"delta": {"type": kind}}:
            return kind, event["index"]
    return event.get("type"), event.get("index", event.get("output_index")), "usage" in event


def _cut_points(kinds: Sequence[object], everywhere: bool) -> list[int]:
    points = range(1, len(kinds))
    return list(points) if everywhere else sorted({(kinds[at - 1], kinds[at]): at for at in points}.values())
