"""Moves blocks between Ascend devices with CANN's llm_datadist, through its version 2 cache manager."""

import itertools
import logging
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from engine_adapters.npu_worker.kv.cache import Cache
from engine_adapters.npu_worker.kv.connection import Connection
from engine_adapters.npu_worker.kv.datadist_options import ROLE_NAMES, datadist_plan
from engine_adapters.npu_worker.kv.frames import DatadistLocation
from engine_adapters.npu_worker.kv.settings import DatadistSettings, SettingsError
from engine_adapters.npu_worker.kv.transport import Region, Transport
from engine_adapters.npu_worker.kv.types import Peer, TransferError
from engine_adapters.profile import Role

log = logging.getLogger(__name__)

MAX_LINKS = 512
LOCK_SECONDS = 60.0

_DATA_TYPES = {"float16": "DT_FLOAT16", "bfloat16": "DT_BF16", "float32": "DT_FLOAT", "int8": "DT_INT8"}


@dataclass
class _Link:
    cluster: Any
    generation: int
    peer: Peer | None


class DatadistTransport(Transport):
    """A transport in which the receiver links to the sender on first use and pulls through llm_datadist.

    Calls take turns, because the library refuses a link that is busy.
    """

    def __init__(self, host: str, settings: DatadistSettings, role: Role, rank: int) -> None:
        self._plan = plan = datadist_plan(host, settings, role, rank)
        try:
            import llm_datadist
        except ImportError as error:
            raise SettingsError(
                f"llm_datadist did not load ({error}): install CANN and source its set_env.sh"
            ) from None
        self._api = llm_datadist
        self._role = plan.role
        self._link_timeout_ms = settings.link_timeout_ms
        self._lock = threading.Lock()
        self._registered: dict[Cache, tuple[int, Any]] = {}
        self._model_ids = itertools.count()
        self._generation = secrets.randbits(62)
        self._links: dict[int, _Link] = {}
        self._closed = False
        try:
            self._engine = llm_datadist.LLMDataDist(getattr(llm_datadist.LLMRole, plan.role), plan.cluster_id)
            self._engine.init(dict(plan.options))
        except RuntimeError as error:
            raise SettingsError(f"llm_datadist did not start ({_cause(error)}); it allows one rank a process") from None

    def register(self, cache: Cache) -> None:
        api, layout = self._api, cache.layout
        if layout.dtype not in _DATA_TYPES:
            raise SettingsError(f"llm_datadist moves {', '.join(_DATA_TYPES)}, not {layout.dtype}")
        description = api.CacheDesc(
            num_tensors=len(cache.tensors),
            shape=list(cache.tensors[0].shape),
            data_type=getattr(api.DataType, _DATA_TYPES[layout.dtype]),
            placement=api.Placement.HOST if cache.device == "cpu" else api.Placement.DEVICE,
        )
        with self._turn():
            # A link sees only the memory that was registered before it was made.
            self._drop_links(list(self._links))
            model_id = next(self._model_ids)
            key = api.BlocksCacheKey(self._plan.cluster_id, model_id)
            # By default peers can reach device memory only.
            handle = self._engine.cache_manager.register_blocks_cache(
                description, cache.addresses(), key, remote_accessible=True
            )
            self._registered[cache] = model_id, handle
            self._generation += 1

    def unregister(self, cache: Cache) -> None:
        try:
            with self._turn():
                if registered := self._registered.pop(cache, None):
                    # The library lets go of memory only while there are no links.
                    self._drop_links(list(self._links))
                    self._engine.cache_manager.unregister_cache(registered[1].cache_id)
        except TransferError as error:
            log.warning("could not unregister a cache: %s", error)

    def send(self, connection: Connection, region: Region) -> None:
        region.cache.synchronize()
        plan, (model_id, _) = self._plan, self._registered[region.cache]
        place = (plan.cluster_id, self._role, plan.ip, plan.port, self._generation)
        connection.send(DatadistLocation(*place, model_id, region.layers.start, region.blocks))

    def receive(self, connection: Connection, region: Region, peer: Peer | None) -> None:
        there = connection.receive(DatadistLocation)
        if len(there.blocks) != len(region.blocks) or there.role not in ROLE_NAMES.values():
            raise TransferError("the peer located something other than what was agreed")
        if not region.blocks:
            return
        region.cache.synchronize()
        with self._turn(connection.seconds_left()):
            self._link(there, peer)
            try:
                self._engine.cache_manager.pull_blocks(
                    self._api.BlocksCacheKey(there.cluster_id, there.model_id),
                    self._registered[region.cache][1],
                    there.blocks,
                    region.blocks,
                    src_layer_range=range(there.first_layer, there.first_layer + len(region.layers)),
                    dst_layer_range=region.layers,
                    tensor_num_per_layer=2,
                )
            except RuntimeError:
                self._drop_links([there.cluster_id])
                raise

    def unlink(self, peer: Peer) -> None:
        with self._turn():
            self._drop_links([cluster_id for cluster_id, link in self._links.items() if link.peer == peer])

    def switch_role(self, role: Role) -> None:
        with self._turn():
            self._drop_links(list(self._links))
            listen = {"llm.listenIpInfo": self._plan.options["llm.listenIpInfo"]}
            self._engine.switch_role(getattr(self._api.LLMRole, ROLE_NAMES[role]), listen)
            self._role = ROLE_NAMES[role]
            self._generation += 1

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        with self._turn():
            self._drop_links(list(self._links))
        for cache in list(self._registered):
            self.unregister(cache)
        self._engine.finalize()

    @contextmanager
    def _turn(self, timeout_seconds: float = LOCK_SECONDS) -> Iterator[None]:
        if not self._lock.acquire(timeout=timeout_seconds):
            raise TransferError("timed out behind another llm_datadist call")
        try:
            yield
        except RuntimeError as error:
            raise TransferError(f"llm_datadist: {_cause(error)}") from None
        finally:
            self._lock.release()

    def _link(self, there: DatadistLocation, peer: Peer | None) -> None:
        link = self._links.get(there.cluster_id)
        if link is not None and link.generation == there.generation:
            link.peer = peer or link.peer
            return
        if link is not None:
            self._drop_links([there.cluster_id])
        elif len(self._links) >= MAX_LINKS:
            self._drop_links([next(iter(self._links))])
        cluster = self._api.LLMClusterInfo()
        cluster.remote_cluster_id = there.cluster_id
        cluster.remote_role_type = getattr(self._api.LLMRole, there.role)
        cluster.append_local_ip_info(self._plan.ip, 0)
        cluster.append_remote_ip_info(there.ip, there.port)
        # A failed link is returned, not raised.
        overall, each = self._engine.link_clusters([cluster], self._link_timeout_ms)
        status = (each[0] if each else overall).name
        if overall.name != "LLM_SUCCESS" and status != "LLM_ALREADY_LINK":
            raise TransferError(f"llm_datadist could not link to {there.ip}:{there.port}: {status}")
        self._links[there.cluster_id] = _Link(cluster, there.generation, peer)

    def _drop_links(self, cluster_ids: list[int]) -> None:
        for cluster_id in cluster_ids:
            clusters = [self._links.pop(cluster_id).cluster]
            if self._engine.unlink_clusters(clusters, self._link_timeout_ms)[0].name != "LLM_SUCCESS":
                # The peer is gone, so only our end can be taken down.
                self._engine.unlink_clusters(clusters, self._link_timeout_ms, force=True)


def _cause(error: RuntimeError) -> str:
    status = getattr(error, "status_code", None)
    return f"{status.name}: {error}" if status is not None else str(error)
