"""Every setting, with its default and its limits. docs/configuration.md is the reference for users."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from engine_adapters.discovery.addresses import MAX_RANKS
from engine_adapters.engines import Engine
from engine_adapters.profile import HandoffKind, PriorityOrder, Role

Policy = Literal["predicted_latency", "kv_cache_affinity", "load_balance", "round_robin"]

Port = Annotated[int, Meta(ge=0, le=65535)]
Count = Annotated[int, Meta(ge=1)]
Index = Annotated[int, Meta(ge=0)]
RankNumber = Annotated[int, Meta(ge=0, le=MAX_RANKS - 1)]
Seconds = Annotated[float, Meta(gt=0)]
Weight = Annotated[float, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Text = Annotated[str, Meta(min_length=1)]

LOOPBACK = "127.0.0.1"
MAX_BLOCK_TOKENS = 1 << 20


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base of every group of settings: immutable, and strict about unknown keys."""


class Tls(Section, frozen=True, kw_only=True):
    """The certificate and key with which a port serves HTTPS."""

    cert_file: Text
    key_file: Text


class Listen(Section, frozen=True, kw_only=True):
    """The inference port, on which clients send their requests."""

    host: Text = LOOPBACK
    port: Port = 8080
    processes: Annotated[int, Meta(ge=1, le=256)] = 1
    tls: Tls | None = None
    routing_headers: bool = True
    max_body_bytes: Count = 64 << 20
    max_header_bytes: Count = 64 << 10
    max_json_depth: Annotated[int, Meta(ge=1, le=500)] = 128
    max_json_values: Count = 1 << 22
    max_batch_prompts: Count = 1 << 14
    upload_timeout_seconds: Seconds = 30.0
    idle_timeout_seconds: Seconds = 120.0
    drain_delay_seconds: Annotated[float, Meta(ge=0, le=3600)] = 0.0
    """After SIGTERM, /readyz fails at once, and new requests are still taken for this long."""
    shutdown_grace_seconds: Annotated[float, Meta(ge=0)] = 30.0
    callback_host: Text | None = None
    """This machine as decode engines reach it, for the layerwise hand-off. Default: the address they see us on."""
    callback_port: Port = 0
    """Front end i takes layerwise callbacks on this port + i; 0 picks free ports."""
    allow_unauthenticated: bool = False
    """Lets a reload remove the last of `api_keys`."""
    keep_alive_seconds: Annotated[float, Meta(ge=0)] = 15.0
    """A stream that has been silent this long gets an SSE comment; 0 sends none."""
    cors_origins: tuple[Text, ...] = ()
    """The web pages that may call this port, as https://chat.example.com or "*". For others the engine decides."""
    team_header: Text | None = None
    """The header in which a gateway names the team of a request that it has authenticated."""


class Picker(Section, frozen=True, kw_only=True):
    """The endpoint picker, which a gateway asks over gRPC where to send each request."""

    host: Text = LOOPBACK
    port: Port = 9002
    health_port: Port | None = None
    """A second port with only the health service, and never TLS."""
    tls: Tls | None = None
    fallbacks: Annotated[int, Meta(ge=0, le=8)] = 0
    """How many more endpoints to name after the chosen one. Some gateways take no list."""


class Admin(Section, frozen=True, kw_only=True):
    """The admin port, which serves metrics, probes, the status page and the admin API."""

    host: Text = LOOPBACK
    port: Port = 8081
    api_key: Text | None = None
    allow_unauthenticated: bool = False
    tls: Tls | None = None


class Conductor(Section, frozen=True, kw_only=True):
    """Where the conductor runs, and how to reach it."""

    urls: tuple[Text, ...] = ()
    """External conductors, the preferred one first. With none, `serve` runs its own on `host` and `port`."""
    host: Text = LOOPBACK
    port: Port = 0
    api_key: Text | None = None
    allow_unauthenticated: bool = False
    ca_file: Text | None = None
    snapshot_file: Text | None = None


class KvAffinity(Section, frozen=True, kw_only=True):
    """The weights of the kv_cache_affinity policy, under MindIE-Motor's names."""

    mode: Literal["unified", "load_gated"] = "unified"
    load_weight: Weight = 1.0
    overlap_credit: Weight = 1.0
    prefill_load_scale: Weight = 1.0
    load_gate_topn: Index = 0
    w_npu: Weight = 1.0
    w_cpu: Weight = 1.0
    w_disk: Weight = 0.0
    hit_rate_threshold: Annotated[float, Meta(ge=0, le=1)] = 0.0


# It is sent to conductors, and an older one refuses a key that it does not know. So defaults are left out.
class Scheduling(Section, frozen=True, kw_only=True, omit_defaults=True):
    """The routing policy and the limits of the queue."""

    policy: Policy = "predicted_latency"
    shadow_policy: Policy | None = None
    max_queue_length: Index = 10_000
    max_queue_seconds: Seconds = 300.0
    client_priority: bool = False
    slice_prefill: bool = True
    kv_affinity: KvAffinity = KvAffinity()
    skip_prefill: bool = True
    """Lets a decode rank compute a prompt by itself when that is sooner, and little work."""


class Timeouts(Section, frozen=True, kw_only=True):
    """How long to wait for an engine at each phase of a request."""

    connect_seconds: Seconds = 5.0
    first_token_seconds: Seconds = 600.0
    between_tokens_seconds: Seconds = 120.0
    whole_reply_seconds: Seconds = 3600.0
    """For a reply that is not streamed, which has no first token to wait for."""


class Retries(Section, frozen=True, kw_only=True):
    """When a failed request is tried again on another rank."""

    max_attempts: Count = 4
    budget_share: Weight = 0.2
    """Retries after an engine's error reply, as a share of recent requests."""
    continue_streams: bool = True
    hold_tool_calls_seconds: Annotated[float, Meta(ge=0)] = 60.0
    """How long a stream's tool calls are kept from the client, so that another rank could write them again."""


class Health(Section, frozen=True, kw_only=True):
    """How often engines are probed, and how many failures take one out of service."""

    interval_seconds: Seconds = 2.0
    timeout_seconds: Seconds = 5.0
    failures: Count = 3
    breaker_failures: Count = 5
    breaker_seconds: Seconds = 5.0


class ClientKey(Section, frozen=True, kw_only=True):
    """One API key of the inference port, with its team's limits. Entries with one name are one team."""

    name: Text
    key: Text | None = None
    """Only a team that a gateway names can do without."""
    requests_per_second: Annotated[float, Meta(gt=0)] | None = None
    burst: Count | None = None
    cache_salt: Text | None = None
    priority: int = 0
    share: Annotated[float, Meta(ge=0.001, le=1_000_000)] = 1.0
    """Its team's weight among the teams of one priority."""
    tokens_per_minute: Count | None = None
    """Prompt and output together. Up to a minute's worth can be used at once."""
    max_open_requests: Count | None = None
    max_queue_seconds: Seconds | None = None
    """A request that would wait longer is refused at once."""
    models: tuple[Text, ...] | None = None
    """The models and adapters that it may use. Default: all."""
    gateway: bool = False
    """Whether its requests may name their team in `listen.team_header`."""


class Logging(Section, frozen=True, kw_only=True):
    """What is logged, and in which format."""

    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["text", "json"] = "text"
    requests: bool = True


class Telemetry(Section, frozen=True, kw_only=True):
    """Where spans and recorded traffic go."""

    otlp_endpoint: Text | None = None
    trace_file: Text | None = None
    """Where to record traffic for `simulate`: times, lengths and block ids, never text."""


class RankRange(Section, frozen=True, kw_only=True):
    """Ranks `first` to `last`, which publish on `host`. Ports are bases to which the rank is added."""

    first: RankNumber
    last: RankNumber
    host: Text | None = None
    port: Port | None = None
    replay_port: Port | None = None
    first_pin: RankNumber | None = None
    """The value that pins rank `first`, where it is not the rank itself."""


class KvEvents(Section, frozen=True, kw_only=True):
    """Where an instance publishes its KV-cache events."""

    enabled: bool = True
    endpoint: Text | None = None
    replay_endpoint: Text | None = None
    bind: bool = False
    """Listen on the endpoint, for an engine that connects out."""
    ranks: tuple[RankRange, ...] = ()

    def spans_by_rank(self) -> dict[int, RankRange]:
        return {rank: span for span in self.ranks for rank in range(span.first, span.last + 1)}


class InstanceSettings(Section, frozen=True, kw_only=True):
    """What can be set for an instance, apart from its address; the rest is discovered."""

    engine: Engine | None = None
    version: Text | None = None
    role: Role | None = None
    dp_size: Annotated[int, Meta(ge=1, le=MAX_RANKS)] | None = None
    block_size: Annotated[int, Meta(ge=1, le=MAX_BLOCK_TOKENS)] | None = None
    max_running: Annotated[int, Meta(ge=1, le=1 << 20)] | None = None
    """How many sequences one rank runs at once. Default: learnt from its load reports."""
    kv_events: KvEvents = KvEvents()
    handoff: HandoffKind | None = None
    group: str = ""
    bootstrap_host: Text | None = None
    bootstrap_port: Port | None = None
    priority_order: PriorityOrder | None = None
    """Which requests the engine runs first, if it schedules by priority. It is then sent each key's."""
    output_parsers: bool | None = None
    """Whether the engine parses reasoning out of its output, which rules out continuing a broken chat stream."""
    api_key: Text | None = None
    ca_file: Text | None = None
    labels: dict[str, str] = field(default_factory=dict)
    """Shown with the instance, and in the metric `instance_label`. They do not affect routing."""


class InstanceConfig(InstanceSettings, frozen=True, kw_only=True):
    """One engine's HTTP address, with its settings."""

    url: Text
    id: Text | None = None
    traffic_share: Share | None = None
    """Makes it a canary, which gets this share of the model's new conversations."""


class Kubernetes(Section, frozen=True, kw_only=True):
    """Which pods are a model's instances."""

    selector: Text | None = None
    inference_pool: Text | None = None
    """An InferencePool of the namespace, whose selector and ports stand in for `selector` and `port`."""
    namespace: Text | None = None
    """Default: the coordinator's own, or that of the kubeconfig's context."""
    port: Annotated[int, Meta(ge=1, le=65535)] = 8000
    scheme: Literal["http", "https"] = "http"
    every_pod_serves: bool = False
    """Each pod of a multi-node group has its own HTTP port, and so is an instance by itself."""
    kubeconfig: Text | None = None
    context: Text | None = None
    instance: InstanceSettings = InstanceSettings()
    """For every pod, unless its labels or annotations say otherwise."""


class Autoscaling(Section, frozen=True, kw_only=True):
    """What the metric `desired_instances` aims at, and how long a request waits for a model's first instance."""

    first_token_seconds: Seconds = 5.0
    scale_down_seconds: Annotated[float, Meta(ge=0, le=86400)] = 300.0
    """How long fewer instances must have been enough before the metric falls."""
    wait_seconds: Annotated[float, Meta(ge=0, le=3600)] = 0.0
    """How long a request waits when the model has no instance in service; 0 refuses it at once."""


class ModelConfig(Section, frozen=True, kw_only=True):
    """One model: its name, its tokenizer and the instances that serve it."""

    name: Text | None = None
    """What clients send as "model". If absent, each instance joins the model that it says it serves."""
    aliases: tuple[Text, ...] = ()
    """Other names that clients may send. In one, `*` stands for any text."""
    tokenizer: Text | None = None
    chat_template: Text | None = None
    """A file, for engines started with --chat-template."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    chat_template_content_format: Literal["auto", "string", "openai"] = "auto"
    trust_remote_code: bool = False
    instances: tuple[InstanceConfig, ...] = ()
    kubernetes: Kubernetes | None = None
    autoscaling: Autoscaling = Autoscaling()


class Config(Section, frozen=True, kw_only=True):
    """The whole config file."""

    listen: Listen = Listen()
    picker: Picker | None = None
    admin: Admin = Admin()
    conductor: Conductor = Conductor()
    scheduler: Scheduling = Scheduling()
    timeouts: Timeouts = Timeouts()
    retries: Retries = Retries()
    health: Health = Health()
    api_keys: tuple[ClientKey, ...] = ()
    logging: Logging = Logging()
    telemetry: Telemetry = Telemetry()
    models: tuple[ModelConfig, ...] = ()
    motor_instances: InstanceSettings = InstanceSettings()
    """For instances that arrive through Motor's /instances/refresh, which carries little but their addresses."""
