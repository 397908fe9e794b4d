"""What a request asks for, in the terms that placing it needs."""

from dataclasses import dataclass, field
from typing import NamedTuple

from coordinator.config.schema import ClientKey
from coordinator.core.blocks import ID_BYTES
from coordinator.core.content import Content, MediaText
from coordinator.core.errors import RoutingError
from coordinator.core.fleet import Instance
from coordinator.core.placement import PlacementRequest, PromptKeys
from coordinator.routing.body import JsonBody
from coordinator.routing.catalog import Catalog
from coordinator.routing.prompt_size import estimate_tokens
from coordinator.routing.response_owners import ENDING_CHARS, bound_id
from coordinator.routing.tenants import check_model, effective_salt
from coordinator.tokenizer.prompt import MediaPrompt, Prompt
from engine_adapters.apis import APIS, Api
from engine_adapters.apis.engine_edits import adapter_edits, engine_priority, salt_edits, without_router_fields
from engine_adapters.apis.fields import REMOVE, Edits, cache_namespace, int_field, is_true, named_adapter, text_field
from engine_adapters.profile import Route

MAX_SEQUENCES = 1 << 20
"""More than any rank runs. A client's `n` can be too large for our own messages."""
MAX_MEDIA_TEXT_BYTES = 4 << 20
"""The conductor hashes these ids, and does so in one step."""


class EngineBody(NamedTuple):
    """A request's body as one rank must receive it."""

    content: bytes
    header_pin: int | None
    """The value of the header that picks the rank, where a header does that."""
    priority_header: bytes = b""
    """A header line, for a route that takes no priority in its body."""


@dataclass(slots=True)
class RouteRequest:
    """A client's request, parsed once, whichever front it came through."""

    route: Route
    body: JsonBody
    model: str
    adapter: str | None = None
    salt: str | None = None
    priority: int = 0
    has_team_priority: bool = False
    """Whether `priority` is sent to the engines that schedule by it."""
    team: str = ""
    share: float = 1.0
    max_wait_seconds: float | None = None
    streamed: bool = False
    """Whether the sender will report the reply's first token."""
    handoff: bool = True
    """Whether it can be split between a prefill and a decode instance."""
    among: tuple[str, ...] | None = None
    """The only instances that it may go to, if a gateway has named some."""
    edits: Edits = field(default_factory=dict)
    """Changes to the body for every engine."""
    credentials: bytes = b""
    """The client's own key as header lines, for engines that have none configured while we check none either."""
    response_id: str | None = None
    """A stored response that the request refers to."""
    owner: str | None = None
    """The tenant that its response's id is to be bound to, if any; empty for that of the keys with no salt."""
    prompt_tokens: int = 0
    """Set when it is tokenized; an estimate if it cannot be."""
    prompts: dict[str, Prompt] | None = None
    """By dialect, the prompt (of a batch, the longest); None until tokenizing has been tried."""
    keys: tuple[PromptKeys, ...] = ()
    content: Content | None = None
    has_salted_names: bool = False
    """Whether its images' `uuid`s have been salted, and so must not be again on a retry."""

    @property
    def api(self) -> Api:
        return APIS[self.route]

    @property
    def batch_size(self) -> int | None:
        return self.api.batch_size(self.body.fields)

    @property
    def has_all_ids(self) -> bool:
        return bool(self.prompts) and all(prompt.complete for prompt in (self.prompts or {}).values())

    def for_scheduler(self, sliceable: bool = False) -> PlacementRequest:
        fields, api = self.body.fields, self.api
        return PlacementRequest(
            self.model,
            self.prompt_tokens,
            self.keys,
            self.route,
            self.adapter,
            self.salt if "extra_key" in self.edits else cache_namespace(fields, self.salt),
            self.streamed,
            api.max_output_tokens(fields),
            self.priority,
            handoff=self.handoff and api.generates and self.response_id is None,
            sliceable=sliceable,
            content=self.content,
            complete_ids=self.content is not None and self.has_all_ids,
            among=self.among,
            team=self.team,
            share=self.share,
            sequences=min(api.sequences(fields), MAX_SEQUENCES),
            max_wait_seconds=self.max_wait_seconds,
            media_text=self._media_text() if self.content is not None and self.content.media else (),
        )

    def _media_text(self) -> tuple[MediaText, ...]:
        return tuple(
            MediaText(dialect, sum(len(piece.ids) for piece in prompt.pieces) // ID_BYTES, prompt.after_media)
            for dialect, prompt in (self.prompts or {}).items()
            if isinstance(prompt, MediaPrompt) and sum(map(len, prompt.after_media)) <= MAX_MEDIA_TEXT_BYTES
        )

    def edits_for(self, instance: Instance) -> Edits:
        """With the model, the adapter and the salt written as this instance needs them."""
        fields, edits = self.body.fields, self.edits
        name, served = fields.get("model"), instance.served_names or (self.model,)
        # An engine refuses a model name that is only ours, or that only its peers have.
        if (name == self.model or (name and self.adapter is None)) and name not in served:
            edits = edits | {"model": served[0]}
        if self.adapter is not None and fields:
            edits = edits | adapter_edits(instance.profile, self.route, fields, served[0], self.adapter)
        if self.salt is not None:
            extra_key = edits.get("extra_key", fields.get("extra_key"))
            edits = edits | salt_edits(instance.profile, self.route, self.salt, extra_key)
        if self._sends_priority(instance):
            edits = edits | {"priority": engine_priority(instance.priority_order, self.priority)}
        return edits

    def body_for(self, instance: Instance, pin: int, more_edits: Edits | None = None) -> EngineBody:
        edits, header_pin = self.edits_for(instance) | (more_edits or {}), None
        if self.owner is not None and more_edits and (key := self.api.id_key) in more_edits:
            # A hand-off that names the request itself must not cost it the ending that shows its tenant.
            edits[key] += self.edits[key][-ENDING_CHARS:]
        if len(instance.ranks) > 1:
            profile = instance.profile
            if self.route in profile.header_pinned:
                header_pin = pin
            elif self.route in profile.body_pinned:
                edits[profile.pin_field] = pin
        priority_header = b""
        if self._sends_priority(instance) and (name := instance.profile.priority_headers.get(self.route)):
            priority_header = b"%b: %d\r\n" % (name, edits["priority"])
        return EngineBody(self.body.edited(edits), header_pin, priority_header)

    def _sends_priority(self, instance: Instance) -> bool:
        return self.has_team_priority and instance.priority_order != "none"

    def make_ids_unique(self) -> None:
        api, fields = self.api, self.body.fields
        if self.owner is None:
            self.edits = self.edits | api.unique_ids(fields)
        else:
            self.edits = self.edits | {api.id_key: bound_id(fields.get(api.id_key), self.owner)}


def check_batch(route: Route, body: JsonBody, max_prompts: int) -> None:
    """Raises RoutingError if the prompts, or a list with an entry for each of them, are too many."""
    api, fields = APIS[route], body.fields
    size = api.batch_size(fields) or 0
    for name in (api.id_key, "sampling_params", "lora_path", "extra_key", "cache_salt"):
        if name in fields and isinstance(fields[name], list):
            size = max(size, len(fields[name]))
    if size > max_prompts:
        message = f"a batch of {size} is over the limit of {max_prompts} prompts (listen.max_batch_prompts)"
        raise RoutingError("batch_too_large", message)


def join_team(request: RouteRequest, key: ClientKey) -> None:
    """Gives the request its team's place in the queue. Raises RoutingError if the team may not use its model."""
    check_model(key, request.model, request.adapter)
    request.priority, request.team, request.share = key.priority, key.name, key.share
    request.max_wait_seconds = key.max_queue_seconds


def read_request(
    route: Route, body: JsonBody, catalog: Catalog, key: ClientKey | None = None, client_priority: bool = False
) -> RouteRequest:
    """Raises RoutingError if the body names no model that we have."""
    fields = body.fields
    model, adapter = catalog.resolve(text_field(fields, "model"))
    request = RouteRequest(route, body, model, adapter or named_adapter(fields))
    request.streamed = request.api.generates and is_true(fields.get("stream"))
    request.handoff = catalog.can_split(model, request.api, fields)
    request.edits = without_router_fields(fields)
    request.salt = text_field(fields, "cache_salt")
    if key is not None:
        join_team(request, key)
        request.has_team_priority = True
        request.make_ids_unique()
        if key.cache_salt is not None:
            # Older SGLang joins salt and extra key into one string, which could spell another tenant's salt.
            request.salt = request.edits["cache_salt"] = effective_salt(key, cache_namespace(fields, request.salt))
            if "extra_key" in fields:
                request.edits["extra_key"] = REMOVE
    if client_priority:
        request.priority += int_field(fields, "priority") or 0
    elif "priority" in fields:
        request.edits["priority"] = REMOVE
    request.response_id = request.api.stored_response_id(fields)
    if not request.api.generates or request.response_id is not None:
        request.prompt_tokens = estimate_tokens(request.api, fields)
    return request
