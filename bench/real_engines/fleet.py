"""The set-ups of real engines that the checks share, and `serve` in front of them."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import yaml

from bench.real_engines.client import Json, Reply, send
from bench.real_engines.engines import HTTP, RealEngine, RealSglang, read_metric
from coordinator.demo.launch import free_ports, local_url, start_coordinator

Layout = Literal["one rank", "two ranks", "pair"]

SMALL_CACHE_TOKENS = 2048
"""Small enough to be filled in seconds."""
EVENT_SECONDS = 0.25
"""A reply's last token can complete a block, and that event would race with a follow-up sent in the same instant."""


class CheckFailed(Exception):
    """What a check found wrong."""


def require(condition: object, failure: str) -> None:
    if not condition:
        raise CheckFailed(failure)


def engine_flags(*engines: RealEngine) -> list[str]:
    return [word for each in engines for word in ("--engine" if each.role == "mixed" else f"--{each.role}", each.url)]


@dataclass(frozen=True)
class Serving:
    """A running coordinator and the engines behind it."""

    url: str
    admin_url: str
    engines: tuple[RealEngine, ...]

    def ask(self, route: str, body: Json, headers: dict[str, str] | None = None) -> Reply:
        """A reply that must succeed."""
        time.sleep(EVENT_SECONDS)
        reply = send(self.url, route, body, headers)
        require(reply.succeeded, f"a request failed: {reply}")
        return reply

    def admin(self, method: str, path: str, body: Json | None = None) -> Any:
        return HTTP.request(method, self.admin_url + path, json=body).raise_for_status().json()

    def metric(self, name: str) -> float:
        return read_metric(self.admin_url, name)

    def wait_for(self, condition: Callable[[Json], bool], failure: str) -> None:
        """Returns when it holds for every instance."""
        for _ in range(60):
            if all(condition(self.admin("GET", f"/instances/{engine.id}")) for engine in self.engines):
                return
            time.sleep(0.5)
        raise CheckFailed(failure)


@contextlib.contextmanager
def serve(*engines: RealEngine, **settings: object) -> Iterator[Serving]:
    """With no setting but these, the engines' URLs and roles, and two free ports."""
    port, admin_port = free_ports(), free_ports()
    serving = Serving(local_url(port), local_url(admin_port), engines)
    flags = engine_flags(*engines)
    with contextlib.ExitStack() as stack:
        if settings:
            config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "fleet.yaml")
            config.write_text(yaml.safe_dump(settings))
            flags += ["--config", str(config)]
        server = stack.enter_context(start_coordinator(port, admin_port, *flags))
        try:
            serving.wait_for(lambda each: each["state"] == "serving", "not every engine joined")
            serving.wait_for(lambda each: each["token_source"] == "local", "our ids are not the engine's")
            yield serving
        except Exception:
            print(server.output()[-4000:])
            raise


class Family(contextlib.ExitStack):
    """vLLM or SGLang, with the engine of one rank that all its set-ups share."""

    def __init__(self, engine_class: type[RealEngine]) -> None:
        super().__init__()
        self.engine_class = engine_class

    @cached_property
    def one_rank(self) -> RealEngine:
        """A set-up by itself, and for the others the source of the right text and the engine to fail over to."""
        return self.enter_context(self.engine_class())

    @cached_property
    def with_parsers(self) -> RealEngine:
        """An engine of one rank that parses reasoning and tool calls."""
        return self.enter_context(self.engine_class(parsers=True))


class Setup(contextlib.ExitStack):
    """Engines of one family in one layout. They and their coordinator are started when first used."""

    def __init__(self, family: Family, layout: Layout) -> None:
        super().__init__()
        self.family = family
        self.layout = layout
        self.routes = family.engine_class.routes

    @cached_property
    def engines(self) -> tuple[RealEngine, ...]:
        """The one that prefills comes first."""
        start = self.family.engine_class
        if self.layout == "one rank":
            return (self.family.one_rank,)
        if self.layout == "two ranks":
            return (self.enter_context(start(dp_size=2, cache_tokens=SMALL_CACHE_TOKENS)),)
        if start is RealSglang:
            prefill = start(role="prefill", dp_size=2, cache_tokens=SMALL_CACHE_TOKENS)
        else:
            prefill = start(role="prefill")
        self.callback(prefill.stop)
        decode = self.enter_context(start(role="decode"))
        return self.enter_context(prefill), decode

    @cached_property
    def serving(self) -> Serving:
        return self.enter_context(serve(*self.engines))

    @property
    def pinned_routes(self) -> list[str]:
        """Those on which we decide the rank, and so can predict the hit."""
        first = self.engines[0]
        return [route for route in self.routes if first.dp_size == 1 or route not in first.unpinned_routes]
