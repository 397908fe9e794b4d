"""What the vLLM and SGLang stand-ins share."""

import asyncio
import itertools
import json
import time

from aiohttp import web

from coordinator.demo.launch import free_ports
from engine_adapters.chat.dialects import dialect_name
from engine_adapters.chat.errors import RenderError
from tests.support.background import on_loop
from tests.support.cache import PrefixCache
from tests.support.exchange import Fault, Received, Rejected
from tests.support.generation import Generation
from tests.support.handoffs import HANDOFFS
from tests.support.listener import Listener
from tests.support.model import load_model
from tests.support.publisher import Publisher
from tests.support.waiting import eventually

ROUTES = {
    "/v1/completions": "completions",
    "/v1/chat/completions": "chat",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
}


class StandIn(Listener):
    """An engine with no model behind it. The class attributes below are its keyword options.

    Most can also be assigned while it runs; ports, ranks and block size take effect at the next `start()`.
    `requests` records inference requests, and `probes` the paths of all others.
    """

    model = "model"
    version = ""
    dp_size = 1
    block_size = 16
    capacity_blocks = 4096
    max_model_len = 1 << 17
    adapters = ()
    role = "mixed"
    handoff = None
    """For prefill and decode: a key of HANDOFFS. By default, the engine's own."""
    api_key = None
    events = True
    replay = True
    reachable_ranks = None
    """The ranks whose event sockets exist. By default, all."""
    event_hosts = ()
    """By rank, the loopback address that it publishes on. By default, the HTTP port's."""
    buffer_steps = 10_000
    token_pairs = False
    """Publish tokens as EAGLE does."""
    prefix_caching = True
    reports_cached_tokens = True
    obeys_pins = True
    has_tokenize = True
    health_failures = 0
    """How many coming health probes get a 503."""
    health_seconds = 0.0
    prefill_seconds = 0.0
    token_seconds = 0.0

    def __init__(self, tokenizer, *, host="127.0.0.1", tls=None, **options):
        """`tokenizer` is a folder, and `tls` a server's SSLContext."""
        super().__init__(host, tls)
        for name, value in options.items():
            getattr(self, name)
            setattr(self, name, value)
        self.tokenizer = str(tokenizer)
        self.language_model = load_model(self.tokenizer)
        self.handoff = self.handoff or self.default_handoff
        self.events_port = free_ports(self.dp_size)
        self.replay_port = free_ports(self.dp_size)
        self.bootstrap_port = free_ports()
        self.requests = []
        self.probes = []
        self.faults = []
        self.publishers = {}
        self.released = asyncio.Event()
        self.half = HANDOFFS[self.handoff](self) if self.role != "mixed" else None
        self._turns = itertools.count()

    @property
    def release_number(self):
        return tuple(int(part) for part in self.version.split(".")[:3])

    @property
    def open_requests(self):
        return [received for received in self.requests if received.state == "open"]

    def config(self, **settings):
        """Its entry under `instances`: the url, and only what the real engine of this version would not tell."""
        return {"url": self.url} | self._untold() | ({"api_key": self.api_key} if self.api_key else {}) | settings

    def script(self, *faults):
        self.faults.extend(faults)

    @on_loop
    def release(self):
        """Lets all requests go on that a `hold_at` has stopped."""
        self.released.set()
        self.released = asyncio.Event()

    def wait_subscribed(self, subscribers=1):
        eventually(lambda: all(publisher.subscribers >= subscribers for publisher in self.publishers.values()))

    @on_loop
    def warm(self, rank, ids, adapter=None, salt=None):
        """Caches and announces these ids, as traffic that went straight to the engine would."""
        self.store(rank, ids, adapter, salt)

    @on_loop
    def clear(self, rank, announce=True):
        self.caches[rank].blocks.clear()
        if announce:
            self.publishers[rank].publish([self.event("AllBlocksCleared", {})])

    @on_loop
    def publish(self, rank, *events):
        """One batch of events as given; or, for bytes, that very payload."""
        if isinstance(events[0], bytes):
            self.publishers[rank].publish_payload(events[0])
        else:
            self.publishers[rank].publish(events)

    def prompt_ids(self, route, body):
        """Of the first prompt, if the body holds a batch."""
        try:
            return self.language_model.renderer.encode(route, body, dialect_name(self.kind, self.version))[0]
        except RenderError as error:
            raise Rejected(400, str(error)) from error

    def expected_text(self, path, body, tokens):
        output = self.language_model.tokens(self.prompt_ids(self.routes[path], body))
        return "".join(text for _, text in itertools.islice(output, tokens))

    def store(self, rank, ids, adapter, salt):
        if not self.prefix_caching:
            return
        stored, evicted = self.caches[rank].store(ids, adapter, salt)
        events = [self.removed_event(evicted)] if evicted else []
        events += [self.stored_event(stored)] if stored else []
        if events and rank in self.publishers:
            self.publishers[rank].publish(events)

    def event(self, kind, fields):
        return {"type": kind, **fields} if self.release_number >= self.maps_since else [kind, *fields.values()]

    def take_fault(self, rank):
        for fault in self.faults:
            if fault.times > 0 and fault.rank in (None, rank):
                fault.times -= 1
                return fault
        return Fault()

    def choose_rank(self, route, received):
        pin = self._pin(route, received) if self.obeys_pins else None
        received.pinned = pin is not None
        if pin is not None and not 0 <= pin < self.dp_size:
            raise Rejected(400, f"data_parallel_rank {pin} is out of range [0, {self.dp_size}).", late=True)
        return next(self._turns) % self.dp_size if pin is None else pin

    def running(self, rank):
        return sum(received.rank == rank for received in self.open_requests)

    def _boot(self):
        self.started_at = time.time()
        self.caches = [PrefixCache(self.block_size, self.capacity_blocks) for _ in range(self.dp_size)]
        self.responses = {}
        ranks = range(self.dp_size) if self.reachable_ranks is None else self.reachable_ranks
        hosts = self.event_hosts or [self.url_host] * self.dp_size
        self.publishers = {
            rank: Publisher(
                rank,
                f"tcp://{hosts[rank]}:{self.events_port + rank}",
                f"tcp://{hosts[rank]}:{self.replay_port + rank}" if self.replay else None,
                buffer_steps=self.buffer_steps,
                topic_in_replay=self.release_number >= self.replay_topic_since,
            )
            for rank in (ranks if self.events else ())
        }

    def _halt(self):
        for publisher in self.publishers.values():
            publisher.close()

    async def _handle(self, request):
        path = request.path
        headers = {name.lower(): value for name, value in request.headers.items()}
        received = Received(path, headers, await request.content.read(), request.get_extra_info("peername")[1])
        inference = request.method == "POST" and (path in self.routes or path == "/v1/embeddings")
        (self.requests if inference else self.probes).append(received if inference else path)
        try:
            if self.api_key and self._guards(path) and headers.get("authorization") != f"Bearer {self.api_key}":
                raise Rejected(401, "Unauthorized")
            if not inference:
                return await self._describe(path, received)
            received.body = _parse(received.raw)
            return await Generation(self, request, received).run()
        except Rejected as refusal:
            received.state, received.error = "rejected", str(refusal)
            return web.json_response(self.error_body(refusal.status, str(refusal)), status=refusal.status)
        finally:
            if received.state == "open":
                received.state = "aborted"

    def _clear_if_idle(self):
        """As a real engine that is idle, it announces nothing yet."""
        for cache in () if self.open_requests else self.caches:
            cache.blocks.clear()
        return not self.open_requests

    async def _describe(self, path, received):
        if path == "/health":
            await asyncio.sleep(self.health_seconds)
            failing = self.health_failures > 0
            self.health_failures -= failing
            return web.Response(status=503 if failing else 200)
        if path == "/tokenize" and self.has_tokenize:
            body = _parse(received.raw)
            if self.kind == "vllm" and self.release_number < (0, 35, 0):
                body.pop("reasoning_effort", None)
            ids = self.prompt_ids("chat" if "messages" in body else "completions", body)
            return web.json_response({"count": len(ids), "max_model_len": self.max_model_len, "tokens": ids})
        if path == "/v1/models":
            base = {"object": "model", "owned_by": self.kind, "max_model_len": self.max_model_len}
            cards = [base | {"id": self.model, "root": self._model_root(), "parent": None}]
            cards += [base | {"id": name, "root": name, "parent": self.model} for name in self.adapters]
            return web.json_response({"object": "list", "data": cards})
        if (reply := self._clear_caches(path)) is not None:
            return reply
        found = self._discovery(path)
        if found is None:
            return web.json_response({"detail": "Not Found"}, status=404)
        return web.Response(text=found) if isinstance(found, str) else web.json_response(found)


def _parse(raw):
    try:
        return json.loads(raw)
    except ValueError as error:
        raise Rejected(400, "JSON decode error") from error
