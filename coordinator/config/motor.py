"""Turns MindIE-Motor's user_config.json into our settings, and accounts for every key that it cannot carry over."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

from coordinator.config.binding import Binder
from coordinator.config.document import Node
from coordinator.config.schema import LOOPBACK, KvAffinity
from engine_adapters.discovery.addresses import is_loopback
from engine_adapters.discovery.facts import EngineFacts
from engine_adapters.discovery.fields import section
from engine_adapters.engines.vllm import read_transfer

COORDINATOR = "motor_coordinator_config"

_ENGINES = ("motor_engine_prefill_config", "motor_engine_union_config")
_PLAIN = {
    "api_config.coordinator_api_host": "listen.host",
    "api_config.coordinator_api_infer_port": "listen.port",
    "api_config.coordinator_api_mgmt_port": "admin.port",
    "inference_workers_config.num_workers": "listen.processes",
    "exception_config.connect_timeout": "timeouts.connect_seconds",
    "exception_config.first_token_timeout": "timeouts.first_token_seconds",
    "exception_config.infer_timeout": "timeouts.whole_reply_seconds",
    "exception_config.max_retry": "retries.max_attempts",
    "exception_config.reschedule_config.enable": "retries.continue_streams",
    "circuit_config.failure_threshold": "health.breaker_failures",
    "circuit_config.base_timeout_s": "health.breaker_seconds",
    "tracer_config.endpoint": "telemetry.otlp_endpoint",
}
_REASONS = {
    "coordinator_obs_port": "/metrics is on the admin port",
    "decode_scheduler_type": "decode ranks are chosen by KV occupancy",
    "enable_pd_separation_fallback_to_hybrid": "mixed instances always stand in",
    "retry_delay": "a retry goes to another rank at once",
    "transport_max_retry": "retries.max_attempts covers every kind of failure",
    "max_timeout_s": "the pause doubles up to 16 times health.breaker_seconds",
    "circuit_config": "the breaker is always on",
    "valid_keys": "Motor stores hashes; put the keys themselves in the environment",
    "rate_limit_config": "rate limits belong to keys: api_keys[].requests_per_second",
    "passwd_file": "the private key must have no passphrase",
    "ca_file": "client certificates are not checked",
    "context_budget_mode": "max_tokens is never trimmed",
    "conductor_service": "serve runs its own conductor; for an external kv-conductor set conductor.urls",
    "http_server_port": "serve runs its own conductor; to reach its HTTP API set conductor.port",
    "re_register_interval_sec": "a restarted conductor is told the fleet at once",
    "query_encoding": "front ends have their own link to the conductor",
    "cpu_endpoint": "register pool streams with kv-conductor's POST /register",
    "disk_endpoint": "register pool streams with kv-conductor's POST /register",
    "pool_endpoint": "register pool streams with kv-conductor's POST /register",
    "store_backend": "register pool streams with kv-conductor's POST /register",
}


@dataclass
class Conversion:
    """The settings made from Motor's file, with notes and the keys that could not be carried over."""

    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """Motor's keys, each with the reason."""


def convert(document: dict[str, Any]) -> Conversion:
    return _Converter(document).run()


def _leaves(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        elif value not in (None, "", []):
            yield f"{prefix}{key}", value


class _Converter:
    def __init__(self, document: dict[str, Any]) -> None:
        self._document = document
        # Motor reads its TLS sections from either place.
        self._unused = {
            key.replace("motor_deploy_config.tls_config.", f"{COORDINATOR}."): value for key, value in _leaves(document)
        }
        # Motor's own defaults, so that clients and probes find the ports where they were.
        self._result = Conversion(
            {"listen": {"host": f"${{POD_IP:-{LOOPBACK}}}", "port": 1025}, "admin": {"port": 1026}}
        )

    def run(self) -> Conversion:
        for theirs, ours in _PLAIN.items():
            self._carry(ours, f"{COORDINATOR}.{theirs}")
        self._carry("listen.max_body_bytes", f"{COORDINATOR}.rate_limit_config.max_request_body_size", change=_from_mb)
        self._scheduler()
        self._tls("listen", "infer_tls_config")
        self._tls("admin", "mgmt_tls_config")
        self._admin()
        self._client_keys()
        self._engines()
        self._take("version")
        for key in self._unused:
            top = key.partition(".")[0]
            if top.startswith("motor_") and top != COORDINATOR and top != key:
                self._result.left_out[top] = (
                    "it configures engines or Motor's other parts, which keep running as before"
                )
            else:
                reasons = (_REASONS[part] for part in reversed(key.split(".")) if part in _REASONS)
                self._result.left_out[key] = next(reasons, "there is no such setting")
        return self._result

    def _take(self, *keys: str) -> Any:
        """The first that is set; the others are older spellings of it."""
        return next(iter([self._unused.pop(key) for key in keys if key in self._unused]), None)

    def _carry(self, target: str, *keys: str, change: Callable[[Any], Any] = lambda value: value) -> None:
        source = next((key for key in keys if key in self._unused), None)
        if source is None or (value := change(self._take(*keys))) is None:
            return
        *parents, name = target.split(".")
        node = Node(str(value) if isinstance(value, str | int | float) else [], "")
        for key in reversed(target.split(".")):
            node = Node({key: node}, "")
        binder = Binder(Path())
        if (config := binder.bind(node)) is None:
            self._result.left_out[source] = binder.faults[0]
            return
        settings = self._result.settings
        for parent in parents:
            settings = settings.setdefault(parent, {})
        settings[name] = attrgetter(target)(config)

    def _switch(self, feature: str, *names: str) -> bool:
        """The settings of a feature that is off are not worth listing as lost."""
        is_on = str(self._take(*(f"{COORDINATOR}.{feature}.{name}" for name in names))).lower() == "true"
        if not is_on:
            self._take(*[key for key in self._unused if key.startswith(f"{COORDINATOR}.{feature}.")])
        return is_on

    def _scheduler(self) -> None:
        base = f"{COORDINATOR}.scheduler_config"
        self._carry("scheduler.policy", f"{base}.prefill_scheduler_type", f"{base}.scheduler_type")
        for key in KvAffinity.__struct_fields__:
            self._carry(f"scheduler.kv_affinity.{key}", f"{base}.kv_affinity.{key}", f"{base}.kv_affinity_{key}")
        self._result.settings.setdefault("scheduler", {}).setdefault("policy", "load_balance")
        self._result.notes.append("scheduler.policy is the one that Motor used; remove it to get predicted_latency")

    def _tls(self, ours: str, feature: str) -> None:
        if self._switch(feature, "enable_tls", "tls_enable"):
            files = {key: self._take(f"{COORDINATOR}.{feature}.{key}") for key in ("cert_file", "key_file")}
            unknown = {key: f"${{KV_{ours}_{key}}}".upper() for key, file in files.items() if not file}
            self._result.settings[ours]["tls"] = files | unknown

    def _admin(self) -> None:
        admin, host = self._result.settings["admin"], self._result.settings["listen"]["host"]
        if self._switch("mgmt_api_key_config", "enable_api_key"):
            file = self._take(f"{COORDINATOR}.mgmt_api_key_config.api_key_file") or "Motor's key file"
            admin |= {"host": host, "api_key": "${KV_ADMIN_API_KEY}"}
            self._result.notes.append(f"set KV_ADMIN_API_KEY to the key in {file}")
        elif not is_loopback(str(host)):
            self._result.notes.append(
                f"the admin port has no key, so it stays on {LOOPBACK}; for Motor's controller or a kubelet to reach "
                "it, set admin.host, and admin.api_key or admin.allow_unauthenticated"
            )

    def _client_keys(self) -> None:
        if self._switch("api_key_config", "enable_api_key"):
            hashes = self._unused.get(f"{COORDINATOR}.api_key_config.valid_keys")
            numbers = range(1, (len(hashes) if isinstance(hashes, list) else 1) + 1)
            self._result.settings["api_keys"] = [{"name": f"key-{n}", "key": f"${{KV_API_KEY_{n}}}"} for n in numbers]
            self._result.notes.append("set each KV_API_KEY_n to a client's key")
        if self._switch("rate_limit_config", "enable_rate_limit"):
            self._unused.setdefault(f"{COORDINATOR}.rate_limit_config.max_requests", 1000)

    def _engines(self) -> None:
        def keys(own: tuple[str, ...], engine: str = "") -> list[str]:
            conductors = ("kv_conductor_config", "prefill_kv_event_config", f"{COORDINATOR}.prefill_kv_event_config")
            spellings = (engine, engine.replace("-", "_")) if engine else ()
            return [f"{base}.{key}" for base in conductors for key in own] + [
                f"{base}.engine_config.{key}" for base in _ENGINES for key in spellings
            ]

        # With no name, each engine joins the model that it says it serves.
        tokenizer = self._take(*keys(("model_path",), "model"))
        if isinstance(tokenizer, str):
            self._result.settings["models"] = [{"tokenizer": tokenizer}]
        kinds = [*(f"{base}.engine_type" for base in _ENGINES), *keys(("engine_type",))]
        self._carry("motor_instances.engine", *kinds)
        self._carry("motor_instances.block_size", *keys(("block_size",), "block-size"))
        for ours, theirs in (
            ("endpoint", ("npu_endpoint", "xpu_endpoint", "endpoint")),
            ("replay_endpoint", ("replay_endpoint",)),
        ):
            self._carry(f"motor_instances.kv_events.{ours}", *keys(theirs, f"kv-events-config.{ours}"))
        engine = section(section(self._document.get(_ENGINES[0])).get("engine_config"))
        facts = EngineFacts()
        read_transfer(facts, section(engine.get("kv_transfer_config") or engine.get("kv-transfer-config")))
        if facts.handoff:
            self._result.settings.setdefault("motor_instances", {})["handoff"] = facts.handoff
        self._result.notes.append(
            "Motor's file lists no engines: let its controller post them to /instances/refresh, or list them under "
            "models[0].instances, each with its url, its role and the keys of motor_instances"
        )


def _from_mb(value: Any) -> Any:
    """Motor's 0 means no limit, for which ours stands in."""
    return (int(value * (1 << 20)) or None) if isinstance(value, int | float) and abs(value) < 1 << 63 else value
