"""Our settings as llm_datadist's role, cluster id and option map. Needs no CANN, so they can be checked anywhere."""

import ipaddress
from dataclasses import dataclass

from engine_adapters.npu_worker.kv.settings import DatadistSettings, SettingsError
from engine_adapters.profile import Role

ROLE_NAMES: dict[str, str] = {"prefill": "PROMPT", "decode": "DECODER", "mixed": "MIX"}


@dataclass(frozen=True)
class DatadistPlan:
    """The arguments with which one rank starts llm_datadist."""

    role: str
    cluster_id: int
    ip: str
    port: int
    options: dict[str, str]


def datadist_plan(host: str, settings: DatadistSettings, role: Role, rank: int) -> DatadistPlan:
    try:
        ip = ipaddress.IPv4Address(host)
    except ValueError:
        raise SettingsError(f'llm_datadist needs an IPv4 address as "host" or "advertise_host", not {host!r}') from None
    port, device_id = settings.port + rank, settings.device_id + rank
    if port > 65535:
        raise SettingsError(f"llm_datadist.port + rank is {port}, which is not a port")
    generated = {
        "ge.exec.deviceId": device_id,
        "ge.session_device_id": device_id,
        # Every role listens, because the side that receives blocks dials, and roles can change.
        "llm.listenIpInfo": f"{ip}:{port}",
        "llm.SyncKvCacheWaitTime": settings.sync_kv_timeout_ms,
        "llm.MemoryUtilization": float(settings.mem_utilization),
        "llm.EnableSwitchRole": 1,
        "llm.EnableCacheManager": 1,
        "llm.EnableRemoteCacheAccessible": 1,
        "llm.LocalCommRes": settings.local_comm_res,
        "llm.RdmaTrafficClass": settings.rdma_traffic_class,
        "llm.RdmaServiceLevel": settings.rdma_service_level,
        "llm.LinkTotalTime": settings.link_total_seconds,
        "llm.LinkRetryCount": settings.link_retry_count,
    }
    options = settings.options | {name: str(value) for name, value in generated.items() if value is not None}
    # The listening address is unique in a fleet, so it makes an id that nobody has to assign.
    cluster_id = int(ip) << 16 | port if settings.cluster_id is None else settings.cluster_id + rank
    return DatadistPlan(ROLE_NAMES[role], cluster_id, str(ip), port, options)
