"""The routing core: the one way from a request to a rank, for the proxy and the library alike."""

import time
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from coordinator.config.schema import ClientKey, Config, ModelConfig
from coordinator.core.errors import RoutingError
from coordinator.core.fleet import Instance, RankId
from coordinator.ipc.conductor import KeyUsed, ResponseHeld
from coordinator.ipc.dial import Dial, dial
from coordinator.routing import paths
from coordinator.routing.body import SMALL_BYTES, JsonBody
from coordinator.routing.catalog import Catalog
from coordinator.routing.conductor_client import ConductorClient, Lease
from coordinator.routing.content import content_of
from coordinator.routing.engine_calls import EngineCalls
from coordinator.routing.field_limits import check_fields
from coordinator.routing.limits import Admission, TeamLimits
from coordinator.routing.media_names import salt_media_names
from coordinator.routing.pacing import Pacer
from coordinator.routing.prompt_cost import content_within, cost_of, may_be_costly
from coordinator.routing.prompts import Prompts, Untokenized
from coordinator.routing.request import RouteRequest, check_batch, read_request
from coordinator.routing.response_owners import ResponseOwners
from coordinator.routing.shortcomings import Shortcomings
from coordinator.routing.slices import SliceSender, can_slice
from coordinator.routing.tenants import ApiKeys, tenant_of
from engine_adapters.apis import APIS
from engine_adapters.profile import Route
from engine_adapters.refusals import lack_in

MIN_SLICED_TOKENS = 256
"""No engine is slow enough for a shorter prompt to be worth slicing."""


class RoutingCore:
    """Reads a request, tokenizes it, waits its turn and reserves a rank for it. The caller sends it.

    request = core.read(route, core.parse(raw_body))
    await core.tokenize(request)
    async with core.route(request) as lease:
        ...  # send it to lease.placement.rank
    """

    def __init__(self, engines: EngineCalls, dial: Dial = dial) -> None:
        self.config = Config()
        self.catalog = Catalog()
        self.keys = ApiKeys()
        self.prompts = Prompts(engines)
        self.conductor = ConductorClient(self._hear, dial)
        self.limits = TeamLimits(self.conductor.links)
        self._engines = engines
        self._owners = ResponseOwners()
        self._shortcomings = Shortcomings()
        self._pacer = Pacer()

    def configure(self, config: Config, models: Sequence[ModelConfig], instances: Sequence[Instance]) -> None:
        self.config = config
        self.catalog = catalog = Catalog(models, instances)
        self.keys.configure(config.api_keys, config.listen.team_header)
        self._owners.ids_are_bound = any(key.cache_salt is not None for key in config.api_keys)
        self.prompts.configure(models, catalog)
        self.conductor.set_catalog(catalog)
        self.conductor.gate.configure(config.scheduler, models, catalog)
        self.conductor.links.configure(config.conductor)

    async def close(self) -> None:
        await self.prompts.close()
        await self.conductor.links.close()

    def admit(self, key: ClientKey) -> None:
        """Counts a request against its key's rate limit, on every front end. Raises RoutingError if it is over."""
        self.keys.admit(key, time.monotonic())
        if key.requests_per_second is not None:
            self.conductor.send(KeyUsed(key.name))

    async def admit_work(self, key: ClientKey, request: RouteRequest) -> Admission | None:
        """Holds a tokenized request to the rest of its team's limits. Raises RoutingError if it is over one."""
        requests, admission = request.api.sequences(request.body.fields), None
        if key.tokens_per_minute is not None or key.max_open_requests is not None:
            admission = await self.limits.admit(key, request.prompt_tokens, requests)
        if requests > 1 and key.requests_per_second is not None:
            self.keys.used_elsewhere(key.name, time.monotonic(), requests - 1)
            self.conductor.send(KeyUsed(key.name, requests - 1))
        return admission

    def parse(self, raw: bytes) -> JsonBody:
        """Raises RoutingError."""
        limits = self.config.listen
        return JsonBody.parse(raw, limits.max_json_depth, limits.max_json_values)

    async def parse_in_turns(self, raw: bytes) -> JsonBody:
        """As `parse`, without holding up the event loop."""
        if len(raw) <= SMALL_BYTES:
            return self.parse(raw)
        limits = self.config.listen
        return await self._pacer.run(JsonBody.parse_in_steps(raw, limits.max_json_depth, limits.max_json_values))

    def read(self, route: Route, body: JsonBody, key: ClientKey | None = None) -> RouteRequest:
        """Raises RoutingError."""
        check_batch(route, body, self.config.listen.max_batch_prompts)
        check_fields(APIS[route], body, self.config.listen.max_batch_prompts)
        request = read_request(route, body, self.catalog, key, self.config.scheduler.client_priority)
        if self._owners.ids_are_bound and request.api.stores_replies:
            request.owner = tenant_of(key) or ""
            request.make_ids_unique()
        if request.response_id is not None:
            self._check_owner(request.response_id, key)
        return request

    def read_posted(self, path: str, body: JsonBody, key: ClientKey | None = None) -> RouteRequest:
        """As `read`, for any of `paths.POSTED`."""
        request = self.read(paths.GENERATION.get(path, "other"), body, key)
        if path in paths.BESIDE_RESPONSES and (earlier := APIS["responses"].stored_response_id(body.fields)):
            self._check_owner(earlier, key)
            request.response_id = earlier
        if path in paths.TOKENIZING:
            # Nothing is computed or cached.
            request.prompt_tokens, request.salt, request.has_team_priority = 0, None, False
        return request

    def read_stored(self, response_id: str, raw: bytes, key: ClientKey | None = None) -> RouteRequest:
        """A request to fetch, cancel or delete a stored response. Raises RoutingError."""
        self._check_owner(response_id, key)
        holder = self._holder_of(response_id)
        if holder is None and len(self.catalog.by_model) > 1:
            raise _unknown_response()
        model = self.catalog.instances[holder[0]].model if holder else self.catalog.resolve(None)[0]
        return RouteRequest("other", JsonBody(raw, {}), model, response_id=response_id)

    async def tokenize(self, request: RouteRequest, remember: bool = True) -> Untokenized | None:
        """Gives the request its prompts, block hashes and content. Returns why it lacks ids for some instances.

        Raises RoutingError for a tenant's request whose images cannot be kept apart from other tenants'.
        """
        if "cache_salt" in request.edits:
            await salt_media_names(request)
        if request.route == "other" or request.response_id is not None:
            return None
        cost = await cost_of(request) if may_be_costly(request.body) else None
        if cost is not None and cost.why_not_tokenized:
            problem: Untokenized | None = self.prompts.forgo(request, cost.why_not_tokenized)
        else:
            problem = await self.prompts.tokenize(request, self._layouts(request.model), remember)
        request.content = await (content_of(request) if cost is None else content_within(cost, request))
        return problem

    def route(self, request: RouteRequest, avoid: tuple[RankId, ...] = ()) -> Lease:
        """For `async with`. The ranks to `avoid` are taken only if there is no other."""
        sliceable = request.prompt_tokens >= MIN_SLICED_TOKENS and can_slice(request)
        wanted = request.for_scheduler(sliceable)
        if request.response_id is not None and (holder := self._holder_of(request.response_id)) is not None:
            # The instance has the response, and the rank that made it has its blocks.
            siblings = tuple(rank for rank in self.catalog.pins if rank[0] == holder[0] and rank != holder)
            wanted = replace(wanted, only_instance=holder[0], avoid=avoid or siblings)
        elif avoid := avoid + self._shortcomings.ranks_to_avoid(request, self._peers(request), time.monotonic()):
            wanted = replace(wanted, avoid=avoid)
        return self.conductor.lease(wanted, SliceSender(request, self._engines) if sliceable else None)

    def refused(self, request: RouteRequest, instance: Instance, message: str) -> tuple[RankId, ...]:
        """Takes in an engine's 4xx. If another replica might serve the request, returns the ranks that cannot."""
        if (lack := lack_in(message)) is None or request.response_id is not None:
            return ()
        return self._shortcomings.refused(request, instance, lack, self._peers(request), time.monotonic())

    def response_stored(self, response_id: str, rank: RankId, key: ClientKey | None) -> None:
        """Later requests that name this response go to its rank, from every front end."""
        notice = ResponseHeld(response_id, rank, tenant_of(key))
        self._owners.add(notice)
        self.conductor.send(notice)

    def _peers(self, request: RouteRequest) -> Sequence[Instance]:
        return self.catalog.by_model.get(request.model, ())

    def _layouts(self, model: str) -> Iterable[tuple[str, int]]:
        """The conductor's, where there is one: it has seen the block sizes in the events."""
        return self.conductor.links.layouts.get(model) or self.catalog.layouts.get(model, [])

    def _holder_of(self, response_id: str) -> RankId | None:
        rank = self._owners.rank_of(response_id)
        return rank if rank in self.catalog.pins else None

    def _check_owner(self, response_id: str, key: ClientKey | None) -> None:
        if self._owners.is_another_tenants(response_id, tenant_of(key)):
            raise _unknown_response()

    def _hear(self, notice: object) -> None:
        if isinstance(notice, KeyUsed):
            self.keys.used_elsewhere(notice.name, time.monotonic(), notice.requests)
        elif isinstance(notice, ResponseHeld):
            self._owners.add(notice)


def _unknown_response() -> RoutingError:
    return RoutingError("not_found", "no instance is known to hold this response")
