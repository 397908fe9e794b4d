"""A strict stand-in for llm_datadist's version 2 API. It opens no socket, and moves bytes by their addresses."""

import ctypes
import enum
import ipaddress
import itertools
import math
import re
from dataclasses import dataclass, field
from types import SimpleNamespace

LLMRole = enum.Enum("LLMRole", {"PROMPT": 1, "DECODER": 2, "MIX": 3})
Placement = enum.Enum("Placement", {"HOST": 0, "DEVICE": 1})
DataType = enum.Enum("DataType", "DT_FLOAT16 DT_BF16 DT_FLOAT DT_INT8")
Code = enum.Enum(
    "LLMStatusCode",
    "LLM_SUCCESS LLM_FAILED LLM_PARAM_INVALID LLM_KV_CACHE_NOT_EXIST LLM_NOT_YET_LINK LLM_ALREADY_LINK "
    "LLM_LINK_FAILED LLM_UNLINK_FAILED LLM_ENGINE_FINALIZED LLM_FEATURE_NOT_ENABLED LLM_SUSPECT_REMOTE_ERROR",
)
ITEM_BYTES = dict(zip(DataType, (2, 2, 4, 1), strict=True))


def within(low, high):
    return lambda text: text.isdigit() and low <= int(text) <= high


OPTION_RULES = {
    "ge.exec.deviceId": re.compile(r"\d+(;\d+)*").fullmatch,
    "ge.session_device_id": within(0, 2**31 - 1),
    "llm.listenIpInfo": re.compile(r"\d+\.\d+\.\d+\.\d+:\d{1,5}").fullmatch,
    "llm.SyncKvCacheWaitTime": within(1, 2**31 - 1),
    "llm.MemoryUtilization": lambda text: "." in text and 0 <= float(text) <= 1,
    "llm.EnableSwitchRole": "1".__eq__,
    "llm.EnableCacheManager": within(0, 1),
    "llm.EnableRemoteCacheAccessible": within(0, 1),
    "llm.RdmaTrafficClass": lambda text: within(0, 255)(text) and int(text) % 4 == 0,
    "llm.RdmaServiceLevel": within(0, 7),
    "llm.LocalCommRes": lambda text: True,
    "llm.LinkTotalTime": within(0, 2**32 - 1),
    "llm.LinkRetryCount": within(1, 100),
}


class LLMException(RuntimeError):
    def __init__(self, status_code):
        super().__init__("refused")
        self.status_code = status_code


def require(condition, code=Code.LLM_PARAM_INVALID):
    if not condition:
        raise LLMException(code)


@dataclass
class CacheDesc:
    num_tensors: int
    shape: list
    data_type: DataType
    placement: Placement = Placement.DEVICE

    @property
    def block_bytes(self):
        return math.prod(self.shape[1:]) * ITEM_BYTES[self.data_type]


@dataclass(frozen=True)
class BlocksCacheKey:
    cluster_id: int
    model_id: int


@dataclass(slots=True)
class LLMClusterInfo:
    remote_cluster_id: int | None = None
    remote_role_type: LLMRole | None = None
    local: list = field(default_factory=list)
    remote: list = field(default_factory=list)

    def append_local_ip_info(self, ip, port):
        require(0 <= port < 65536)
        self.local.append(f"{ipaddress.IPv4Address(ip)}:{port}")

    def append_remote_ip_info(self, ip, port):
        require(0 <= port < 65536)
        self.remote.append(f"{ipaddress.IPv4Address(ip)}:{port}")


class Engine:
    def __init__(self, process, network, role, cluster_id):
        require(isinstance(role, LLMRole) and 0 <= cluster_id < 2**64)
        self.process, self.network, self.role, self.cluster_id = process, network, role, cluster_id
        self.options, self.caches, self.links = {}, {}, {}
        self.cache_ids = itertools.count(1)
        self.fail_next_pull = False

    def init(self, options):
        require(self.process.engine is None, Code.LLM_FAILED)
        require(all(isinstance(value, str) and OPTION_RULES[name](value) for name, value in options.items()))
        require({"ge.exec.deviceId", "ge.session_device_id", "llm.MemoryUtilization"} <= options.keys())
        self.options = options
        self.process.engine = self.network[options["llm.listenIpInfo"]] = self

    def finalize(self):
        self.require_running()
        assert not self.links and not self.caches
        self.process.engine = None
        self.network.pop(self.options["llm.listenIpInfo"], None)

    def require_running(self):
        require(self.process.engine is self, Code.LLM_ENGINE_FINALIZED)

    @property
    def cache_manager(self):
        self.require_running()
        require(self.options.get("llm.EnableCacheManager") == "1", Code.LLM_FEATURE_NOT_ENABLED)
        calls = ("register_blocks_cache", "unregister_cache", "pull_blocks")
        return SimpleNamespace(**{name: getattr(self, f"_{name}") for name in calls})

    def switch_role(self, role, switch_options=None):
        require(self.options.get("llm.EnableSwitchRole") == "1", Code.LLM_FEATURE_NOT_ENABLED)
        require(role is not self.role and not self.links)
        require(role is not LLMRole.PROMPT or "llm.listenIpInfo" in (switch_options or {}))
        self.role = role

    def link_clusters(self, clusters, timeout=3000):
        return self._for_each(clusters, timeout, self._link)

    def unlink_clusters(self, clusters, timeout=3000, force=False):
        return self._for_each(clusters, timeout, lambda cluster: self._unlink(cluster, force))

    def _for_each(self, clusters, timeout, action):
        self.require_running()
        require(isinstance(timeout, int) and timeout > 0)
        codes = [action(cluster) for cluster in clusters]
        return Code.LLM_SUCCESS if set(codes) == {Code.LLM_SUCCESS} else Code.LLM_FAILED, codes

    def _link(self, cluster):
        require(cluster.local and cluster.remote)
        remote = self.network.get(cluster.remote[0])
        if cluster.remote_cluster_id in self.links:
            return Code.LLM_ALREADY_LINK
        if not remote or (remote.cluster_id, remote.role) != (cluster.remote_cluster_id, cluster.remote_role_type):
            return Code.LLM_LINK_FAILED
        # A link knows only the memory that is registered now.
        self.links[remote.cluster_id] = remote, [*remote.caches.values(), *self.caches.values()]
        return Code.LLM_SUCCESS

    def _unlink(self, cluster, force):
        require(cluster.remote_cluster_id in self.links, Code.LLM_NOT_YET_LINK)
        if self.links[cluster.remote_cluster_id][0].process.engine is None and not force:
            return Code.LLM_UNLINK_FAILED
        del self.links[cluster.remote_cluster_id]
        return Code.LLM_SUCCESS

    def _register_blocks_cache(self, desc, addrs, blocks_cache_key=None, remote_accessible=None):
        require(len(addrs) == desc.num_tensors and not self.links)
        require(blocks_cache_key.cluster_id == self.cluster_id and blocks_cache_key not in self.caches)
        cache = self.caches[blocks_cache_key] = SimpleNamespace(cache_id=next(self.cache_ids), desc=desc, addrs=addrs)
        cache.reachable = desc.placement is Placement.DEVICE if remote_accessible is None else remote_accessible
        return cache

    def _unregister_cache(self, cache_id):
        require(not self.links)
        (key,) = [key for key, cache in self.caches.items() if cache.cache_id == cache_id]
        del self.caches[key]

    def _pull_blocks(self, key, target, src_blocks, dst_blocks, *, src_layer_range, dst_layer_range, **options):
        require(key.cluster_id in self.links, Code.LLM_NOT_YET_LINK)
        remote, known = self.links[key.cluster_id]
        failing, self.fail_next_pull = self.fail_next_pull, False
        require(remote.process.engine is remote and not failing, Code.LLM_SUSPECT_REMOTE_ERROR)
        source = remote.caches.get(key)
        require(source in known and target in known, Code.LLM_KV_CACHE_NOT_EXIST)
        require(source.reachable and target.reachable)
        require(options == {"tensor_num_per_layer": 2} and source.desc.block_bytes == target.desc.block_bytes)
        require(0 < len(src_blocks) == len(dst_blocks) and len(src_layer_range) == len(dst_layer_range))

        def addresses(cache, layers, blocks):
            require(layers.step == 1 and 2 * layers.stop <= cache.desc.num_tensors)
            require(all(0 <= block < cache.desc.shape[0] for block in blocks))
            bases = cache.addrs[2 * layers.start : 2 * layers.stop]
            return [base + block * cache.desc.block_bytes for base in bases for block in blocks]

        into, out_of = addresses(target, dst_layer_range, dst_blocks), addresses(source, src_layer_range, src_blocks)
        for to, start in zip(into, out_of, strict=True):
            ctypes.memmove(to, start, target.desc.block_bytes)


def module(network):
    """The library as one process sees it. `network` maps listening addresses to the engines of all processes."""
    names = (LLMRole, Placement, DataType, CacheDesc, BlocksCacheKey, LLMClusterInfo, LLMException, Code)
    process = SimpleNamespace(engine=None, **{each.__name__: each for each in names})
    process.LLMDataDist = lambda role, cluster_id: Engine(process, network, role, cluster_id)
    return process
