"""What a client's request asks for, in the terms that placement and forwarding need."""

import re
from dataclasses import dataclass, field

from coordinator.config.schema import ClientKey, Config
from coordinator.core.fleet import Instance
from coordinator.core.placement import PlacementRequest, PromptKeys
from coordinator.proxy import routes
from coordinator.proxy.http.client import HOP_HEADERS
from coordinator.proxy.http.exchange import Exchange
from coordinator.routing.body import JsonBody
from coordinator.routing.catalog import Catalog
from coordinator.routing.tenants import effective_salt
from engine_adapters import request_fields
from engine_adapters.handoff import REMOVE, ROUTER_ONLY_FIELDS, Edits
from engine_adapters.profile import RANK_HEADER, Route

BYTES_PER_TOKEN = 4
"""For requests that are not tokenized."""
MAX_MEDIA_TOKENS = 4096

_NOT_FORWARDED = HOP_HEADERS | {b"host", b"accept-encoding", b"expect", b"http2-settings", RANK_HEADER.encode()}
_CREDENTIALS = (b"authorization", b"x-api-key")
_form_model = re.compile(rb'name="model"\r\n(?:[^\r\n]+\r\n){0,4}\r\n([^\r\n]{1,256})\r\n').search


@dataclass(slots=True)
class Job:
    method: bytes
    target: bytes
    route: Route
    body: JsonBody
    model: str
    adapter: str | None = None
    salt: str | None = None
    priority: int = 0
    streamed: bool = False
    edits: Edits = field(default_factory=dict)
    """For every leg."""
    headers: bytes = b""
    credentials: bytes = b""
    """The client's, for engines that have no key configured while we check none either."""
    prompt_tokens: int = 0
    keys: tuple[PromptKeys, ...] = ()
    response_id: str | None = None
    """A stored response that the request refers to."""

    @property
    def batch_size(self) -> int | None:
        return request_fields.batch_size(self.route, self.body.fields)

    def demand(self) -> PlacementRequest:
        fields = self.body.fields
        return PlacementRequest(
            self.model,
            self.prompt_tokens,
            self.keys,
            self.route,
            self.adapter,
            request_fields.cache_namespace(fields, self.salt),
            self.streamed,
            0 if self.route == "other" else request_fields.max_output_tokens(self.route, fields),
            self.priority,
            handoff=self.route != "other" and self.response_id is None,
        )

    def edits_for(self, instance: Instance) -> Edits:
        """An engine refuses a model name that is only ours."""
        name = self.body.fields.get("model")
        if name == self.model and instance.served_names and name not in instance.served_names:
            return self.edits | {"model": instance.served_names[0]}
        return self.edits

    def make_ids_unique(self) -> None:
        self.edits = self.edits | request_fields.unique_ids(self.route, self.body.fields)


def job_of_body(route: Route, body: JsonBody, catalog: Catalog, key: ClientKey | None, config: Config) -> Job:
    fields = body.fields
    model, adapter = catalog.resolve(request_fields.text_field(fields, "model"))
    job = Job(b"POST", b"", route, body, model, adapter or request_fields.named_adapter(fields))
    job.prompt_tokens = len(body.raw) // BYTES_PER_TOKEN
    job.streamed = bool(fields.get("stream"))
    if not ROUTER_ONLY_FIELDS.isdisjoint(fields):
        job.edits = {name: REMOVE for name in ROUTER_ONLY_FIELDS if fields.get(name) is not None}
    job.salt = effective_salt(key, request_fields.text_field(fields, "cache_salt"))
    if key is not None:
        job.priority = key.priority
        job.make_ids_unique()
        if key.cache_salt is not None:
            job.edits["cache_salt"] = job.salt
    if config.scheduler.client_priority:
        job.priority += request_fields.int_field(fields, "priority") or 0
    if route == "responses":
        job.response_id = request_fields.text_field(fields, "previous_response_id")
    return job


def job_of_post(exchange: Exchange, catalog: Catalog, key: ClientKey | None, config: Config) -> Job:
    route = routes.GENERATION.get(exchange.path, "other")
    if exchange.path in routes.FORMS and exchange.header(b"content-type", b"").lower().startswith(b"multipart/"):
        found = _form_model(exchange.body)
        model, adapter = catalog.resolve(found[1].decode(errors="replace") if found else None)
        job = Job(b"POST", b"", route, JsonBody(exchange.body, {}), model, adapter)
        job.prompt_tokens = min(len(exchange.body) // BYTES_PER_TOKEN, MAX_MEDIA_TOKENS)
        job.streamed = b'name="stream"' in exchange.body
    else:
        job = job_of_body(route, JsonBody.parse(exchange.body, config.listen.max_json_depth), catalog, key, config)
    if exchange.path in routes.TOKENIZING:
        job.prompt_tokens = 0
    return _addressed(job, exchange, key)


def job_of_stored_response(exchange: Exchange, response_id: str, model: str, key: ClientKey | None) -> Job:
    job = Job(b"", b"", "other", JsonBody(exchange.body, {}), model, response_id=response_id)
    job.streamed = b"stream=true" in exchange.target
    return _addressed(job, exchange, key)


def _addressed(job: Job, exchange: Exchange, key: ClientKey | None) -> Job:
    job.method, job.target = exchange.method, exchange.target
    lines = []
    for pair in exchange.headers:
        if pair[0] in _CREDENTIALS:
            job.credentials += b"%b: %b\r\n" % pair if key is None else b""
        elif pair[0] not in _NOT_FORWARDED:
            lines.append(b"%b: %b\r\n" % pair)
    job.headers = b"".join(lines)
    return job
