"""The library's entry point."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import msgspec

from coordinator.config.document import Node, read_document
from coordinator.config.errors import ConfigError
from coordinator.config.load import checked_config, read_file
from coordinator.config.schema import Config
from coordinator.core.errors import RoutingError
from coordinator.core.placement import Outcome
from coordinator.core.records import RankActivity
from coordinator.library.placement import OpenPlacement
from coordinator.library.runner import InProcessRunner
from coordinator.routing import paths
from coordinator.routing.conductor_client import Lease
from coordinator.routing.request import RouteRequest

log = logging.getLogger(__name__)


class Router:
    """Chooses the rank for each request, as the proxy does, and leaves the sending to its caller.

    Give `engines`, their base URLs, or `config`, the path of a config file. Everything about the engines is
    discovered, but `model` can rename what they serve, and `tokenizer` can name a folder or a hub model. A bad
    setting raises ConfigError. Nothing is contacted until the router is entered with `async with`.
    """

    def __init__(
        self,
        engines: Iterable[str] | str = (),
        *,
        config: str | os.PathLike[str] | None = None,
        model: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
    ) -> None:
        urls = [engines] if isinstance(engines, str) else list(engines)
        if config is None:
            self._config = _config_of(urls, model, tokenizer)
        elif urls or model or tokenizer:
            raise ConfigError("give either config, or engines with model and tokenizer; the file can hold all three")
        else:
            path = Path(config)
            self._config = checked_config(read_document(read_file(path), str(path), os.environ), path.absolute().parent)
        self._runner: InProcessRunner | None = None

    async def __aenter__(self) -> Self:
        """Returns when the fleet is discovered and its events are followed. Raises RoutingError if none serves."""
        if self._runner is not None:
            raise RuntimeError("this Router is already entered")
        self._runner = runner = InProcessRunner(self._config)
        try:
            await runner.start_and_wait()
            if reason := runner.failure or runner.unready_reason():
                errors = [f"{each.id}: {each.error}" for each in runner.membership.members.values() if each.error]
                raise RoutingError("no_instance", "; ".join([reason, *errors[:10]]), retry_after_seconds=1)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            await runner.close()

    @contextlib.asynccontextmanager
    async def route(
        self, body: Mapping[str, Any] | bytes, path: str | None = None, *, avoid: Iterable[OpenPlacement] = ()
    ) -> AsyncIterator[OpenPlacement]:
        """Waits for the request's turn and reserves a rank, until the block is left in any way.

        `path` names the API where the body does not show it. The ranks of the placements to `avoid`, such as those
        that this request has failed on, are taken only if there is no other. Raises RoutingError.
        """
        if (runner := self._runner) is None:
            raise RuntimeError("enter the Router first: async with Router(...) as router")
        try:
            request, path = _read(runner, body, path)
        except RoutingError as error:
            if not await runner.model_search.may_have_found(error, runner.core):
                raise
            request, path = _read(runner, body, path)
        if problem := await runner.core.tokenize(request):
            log.debug("a request is routed without token ids: %s", problem)
        async with runner.core.route(request, tuple((each.instance, each.dp_rank) for each in avoid)) as lease:
            if self._runner is not runner:
                raise RoutingError("no_instance", "the Router was closed while this request waited")
            placement = _open(runner, request, path, lease)
            lease.outcome = Outcome(succeeded=True)
            try:
                yield placement
            except BaseException:
                lease.outcome = Outcome(succeeded=False)
                raise
            finally:
                _close(runner, request, placement, lease)


def _config_of(urls: list[str], model: str | None, tokenizer: str | os.PathLike[str] | None) -> Config:
    if not urls:
        raise ConfigError("give engines, a list of base URLs, or config, the path of a file")
    instances = [Node({"url": Node(url, "engines")}, "engines") for url in urls]
    entries = {"instances": Node(instances, "engines")}
    if model is not None:
        entries["name"] = Node(model, "model")
    if tokenizer is not None:
        entries["tokenizer"] = Node(os.fspath(tokenizer), "tokenizer")
    return checked_config(Node({"models": Node([Node(entries, "engines")], "engines")}, "Router"), Path.cwd())


def _read(runner: InProcessRunner, given: Mapping[str, Any] | bytes, path: str | None) -> tuple[RouteRequest, str]:
    core = runner.core
    body = core.parse(given if isinstance(given, bytes) else _as_json(given))
    if path is None:
        route = paths.evident_route(body.fields)
        path = next(each for each, its_route in paths.GENERATION.items() if its_route == route)
    elif path not in paths.POSTED:
        raise RoutingError("not_found", f"there is no route {path[:200]!r}; try one of {', '.join(paths.GENERATION)}")
    request = core.read_posted(path, body)
    # The caller need not report a first token, so the scheduler must not count on hearing of it.
    request.streamed = request.handoff = False
    core.catalog.check_needs_no_pairing(request.model)
    return request, path


def _as_json(body: Mapping[str, Any]) -> bytes:
    def plain(value: Any) -> Any:
        """Token ids are often held in an array or a tensor."""
        if hasattr(value, "tolist"):
            return value.tolist()
        if isinstance(value, Mapping):
            return dict(value)
        raise TypeError(f"it holds a {type(value).__name__}")

    try:
        return msgspec.json.encode(body, enc_hook=plain)
    except (TypeError, UnicodeEncodeError, RecursionError) as error:
        raise RoutingError("invalid_json", f"the body cannot be written as JSON: {error}") from None


def _open(runner: InProcessRunner, request: RouteRequest, path: str, lease: Lease) -> OpenPlacement:
    core, chosen = runner.core, lease.placement
    instance = core.catalog.instances[chosen.rank[0]]
    body = request.body_for(instance, core.catalog.pins[chosen.rank])

    def read_reply(reply: bytes) -> tuple[int | None, int | None]:
        if response_id := request.api.response_id(reply):
            core.response_stored(response_id, chosen.rank, None)
        return runner.cached_counts.read(instance, request.api, reply), request.api.output_tokens(reply)

    headers = runner.engines.headers(instance.id, body)
    return OpenPlacement(
        instance.url,
        path,
        *chosen.rank,
        chosen.cached_tokens,
        core.catalog.reason_for(lease.request, chosen),
        headers,
        body.content,
        lease,
        read_reply,
    )


def _close(runner: InProcessRunner, request: RouteRequest, placement: OpenPlacement, lease: Lease) -> None:
    rank = lease.placement.rank
    if placement.has_failed:
        lease.outcome = Outcome(succeeded=False)
        runner.observe([RankActivity(rank, failed=1, unreachable=1, failed_last=True)])
    elif lease.outcome.succeeded:
        if request.batch_size is not None:
            # A batch's count is of all its prompts, and the conductor knows the hashes of only one.
            lease.outcome = Outcome(True, None, lease.outcome.output_tokens)
        runner.observe([RankActivity(rank, succeeded=1)])
