"""Faults that the types alone do not show: clashes between settings, bad addresses, missing files."""

import re
import ssl
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import asdict

from coordinator.config.canaries import labels_fault, shares_fault
from coordinator.config.errors import KeyPath, Problem, quoted
from coordinator.config.schema import Config, InstanceConfig, Kubernetes, ModelConfig, Tls
from coordinator.config.teams import team_problems
from coordinator.config.urls import base_url, engine_url_fault, instance_id, url_fault, url_host
from engine_adapters.discovery.addresses import Endpoint, is_host, is_loopback, is_wildcard, machine_of
from engine_adapters.extras import install_advice
from engine_adapters.tls import server_context

_HEADER_SAFE = re.compile(r"[!-~]+")


def config_problems(config: Config) -> Iterator[Problem]:
    yield from _listeners(config)
    yield from _picker(config)
    for index, url in enumerate(config.conductor.urls):
        if fault := url_fault(url):
            yield Problem(("conductor", "urls", index), fault)
    if config.telemetry.otlp_endpoint and (fault := url_fault(config.telemetry.otlp_endpoint)):
        yield Problem(("telemetry", "otlp_endpoint"), fault)
    yield from _authority(config.conductor.ca_file, ("conductor", "ca_file"))
    yield from _writable(config.conductor.snapshot_file, ("conductor", "snapshot_file"))
    yield from _writable(config.telemetry.trace_file, ("telemetry", "trace_file"))
    yield from _client_keys(config)
    yield from _repeats(((("models", i, "name"), model.name) for i, model in enumerate(config.models)), "model name")
    aliases = (
        (("models", i, "aliases", j), alias)
        for i, one in enumerate(config.models)
        for j, alias in enumerate(one.aliases)
    )
    yield from _repeats(aliases, "alias")
    yield from _aliases_in_keys(config)
    motor_instance = InstanceConfig(**asdict(config.motor_instances), url="http://engine")
    yield from instance_problems(motor_instance, ("motor_instances",))
    sound: dict[KeyPath, InstanceConfig] = {}
    for index, model in enumerate(config.models):
        yield from _model(model, ("models", index))
        for position, instance in enumerate(model.instances):
            path = ("models", index, "instances", position)
            problems = list(instance_problems(instance, path))
            yield from problems
            if not problems:
                sound[path] = instance
    repeated = list(_repeats((((*path, "url"), base_url(one.url)) for path, one in sound.items()), "instance"))
    repeated = repeated or list(_repeats((((*path, "id"), instance_id(one)) for path, one in sound.items()), "id"))
    yield from repeated or _shared_event_ports(sound)


def instance_problems(instance: InstanceConfig, path: KeyPath = ()) -> Iterator[Problem]:
    if fault := engine_url_fault(instance.url):
        yield Problem((*path, "url"), fault)
        return
    if instance.id is not None and not re.fullmatch(r"[\w\[][\w.:@\[\]+=-]{0,252}", instance.id, re.ASCII):
        yield Problem((*path, "id"), "an id goes into headers and URLs: use up to 253 letters, digits and . : _ -")
    yield from _key(instance.api_key, (*path, "api_key"))
    yield from _authority(instance.ca_file, (*path, "ca_file"))
    yield from _host(instance.bootstrap_host, (*path, "bootstrap_host"))
    if fault := labels_fault(instance.labels):
        yield Problem((*path, "labels"), fault)
    problems = list(_event_settings(instance, (*path, "kv_events")))
    yield from problems or _own_event_ports(instance, path)


def exposure_problems(config: Config) -> Iterator[Problem]:
    for name, section in (("admin", config.admin), ("conductor", config.conductor)):
        runs_here = name == "admin" or not config.conductor.urls
        if runs_here and not (is_loopback(section.host) or section.api_key or section.allow_unauthenticated):
            advice = f"set {name}.api_key, or {name}.allow_unauthenticated: true on a trusted network"
            yield Problem((name, "host"), f"{quoted(section.host)} is open to other machines with no key; {advice}")


def _listeners(config: Config) -> Iterator[Problem]:
    listen, admin, conductor, picker = config.listen, config.admin, config.conductor, config.picker
    for name, section in (("listen", listen), ("admin", admin), ("conductor", conductor)):
        yield from _host(section.host, (name, "host"))
    yield from _host(listen.callback_host, ("listen", "callback_host"))
    yield from exposure_problems(config)
    yield from _key(admin.api_key, ("admin", "api_key"))
    yield from _key(conductor.api_key, ("conductor", "api_key"))
    yield from _certificate(listen.tls, ("listen", "tls"))
    yield from _certificate(admin.tls, ("admin", "tls"))
    for index, origin in enumerate(listen.cors_origins):
        if not re.fullmatch(r"\*|[A-Za-z][\w+.-]*://[\w.:\[\]-]+/?", origin, re.ASCII):
            yield Problem(
                ("listen", "cors_origins", index), 'must be "*" or like https://chat.example.com, with no path'
            )
    if listen.callback_port + listen.processes > 65536:
        yield Problem(("listen", "callback_port"), "one port for each process would pass 65535")
    taken: list[tuple[str, str, range]] = []
    for name, key, host, first, count in (
        ("listen", "port", listen.host, listen.port, 1),
        ("admin", "port", admin.host, admin.port, 1),
        ("conductor", "port", conductor.host, 0 if conductor.urls else conductor.port, 1),
        ("listen", "callback_port", listen.host, listen.callback_port, listen.processes),
        *(("picker", key, picker.host, getattr(picker, key) or 0, 1) for key in ("port", "health_port") if picker),
    ):
        for other, other_host, ports in taken:
            same_address = machine_of(host) == machine_of(other_host) or is_wildcard(host) or is_wildcard(other_host)
            if first and same_address and ports.start in range(first, first + count):
                yield Problem((name, key), f"port {ports.start} is already {other}; choose another")
        taken.append((f"{name}.{key}", host, range(first, first + count)))


def _picker(config: Config) -> Iterator[Problem]:
    if (picker := config.picker) is None:
        return
    if find_spec("grpc") is None or find_spec("grpc_health") is None:
        yield Problem(("picker",), f"needs gRPC; {install_advice('picker')}")
    yield from _host(picker.host, ("picker", "host"))
    yield from _certificate(picker.tls, ("picker", "tls"))
    engines = [
        each for model in config.models for each in (*model.instances, model.kubernetes and model.kubernetes.instance)
    ]
    if not is_loopback(picker.host) and any(each and each.api_key for each in (*engines, config.motor_instances)):
        message = "the picker gives its callers the engines' keys to send on, so let only the gateway reach its port"
        yield Problem(("picker", "host"), message, fatal=False)


def _client_keys(config: Config) -> Iterator[Problem]:
    yield from team_problems(config)
    owners = {config.admin.api_key: "admin.api_key", config.conductor.api_key: "conductor.api_key"}
    for index, client in enumerate(config.api_keys):
        yield from _key(client.key, ("api_keys", index, "key"))
        if client.key is not None and client.key in owners:
            yield Problem(("api_keys", index, "key"), f"this is also {owners[client.key]}; each needs its own key")
        owners[client.key] = f"the key of {quoted(client.name)}"


def _aliases_in_keys(config: Config) -> Iterator[Problem]:
    """A key's models are compared with what a request's name stands for, so an alias among them would allow nothing."""
    names = {model.name for model in config.models}
    model_of = {alias: model.name for model in config.models if model.name for alias in model.aliases}
    for index, client in enumerate(config.api_keys):
        for name in client.models or ():
            if name in model_of and name not in names:
                message = f"{quoted(name)} is an alias; write {quoted(model_of[name])}, which allows its aliases too"
                yield Problem(("api_keys", index, "models"), message)


def _model(model: ModelConfig, path: KeyPath) -> Iterator[Problem]:
    yield from _readable(model.chat_template, (*path, "chat_template"))
    if fault := shares_fault({f"instances[{i}]": each.traffic_share for i, each in enumerate(model.instances)}):
        yield Problem((*path, "instances"), fault)
    if model.kubernetes is not None:
        yield from _kubernetes(model.kubernetes, (*path, "kubernetes"))
        if model.name is None:
            yield Problem(path, 'missing key "name", which a model with a kubernetes section needs')
    if model.tokenizer and Path(model.tokenizer).is_absolute() and not _is_folder(Path(model.tokenizer)):
        message = f"{quoted(model.tokenizer)} is not a folder that we can read; the engines' /tokenize will be used"
        yield Problem((*path, "tokenizer"), message, fatal=False)


def _kubernetes(settings: Kubernetes, path: KeyPath) -> Iterator[Problem]:
    if find_spec("kubernetes_asyncio") is None:
        yield Problem(path, f"needs a Kubernetes client; {install_advice('kubernetes')}")
    if settings.namespace and not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", settings.namespace):
        yield Problem((*path, "namespace"), "a namespace has up to 63 lower-case letters, digits and hyphens")
    if settings.inference_pool is None:
        if settings.selector is None:
            yield Problem(path, 'missing key "selector", or "inference_pool"')
    elif settings.selector is not None or settings.port != Kubernetes().port:
        yield Problem(
            (*path, "inference_pool"), 'the pool gives the pods and their ports; remove "selector" and "port"'
        )
    elif not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", settings.inference_pool):
        message = (
            'a pool\'s name has lower-case letters, digits, dots and hyphens; its namespace goes under "namespace"'
        )
        yield Problem((*path, "inference_pool"), message)
    if ":" in (settings.selector or ""):
        yield Problem((*path, "selector"), 'write it as for kubectl -l, such as "app=vllm,tier=prod"')
    yield from _readable(settings.kubeconfig, (*path, "kubeconfig"))
    yield from instance_problems(InstanceConfig(url="http://pod", **asdict(settings.instance)), (*path, "instance"))


def _event_settings(instance: InstanceConfig, path: KeyPath) -> Iterator[Problem]:
    events = instance.kv_events
    for key, text in (("endpoint", events.endpoint), ("replay_endpoint", events.replay_endpoint)):
        if text is not None and Endpoint.parse(text) is None:
            yield Problem((*path, key), f'{quoted(text)} is not an event address; write it as "tcp://*:5557"')
    if events.bind and events.endpoint is None:
        yield Problem((*path, "bind"), "needs kv_events.endpoint, the address on which to listen")
    seen: set[int] = set()
    for index, span in enumerate(events.ranks):
        where = (*path, "ranks", index)
        yield from _host(span.host, (*where, "host"))
        if span.last < span.first:
            yield Problem((*where, "last"), f"must be at least first ({span.first})")
        ranks = range(span.first, span.last + 1)
        if twice := seen.intersection(ranks):
            yield Problem(where, f"rank {min(twice)} is already in an earlier range")
            return
        seen.update(ranks)
    if instance.dp_size and len(seen) > instance.dp_size:
        yield Problem((*path, "ranks"), f"names {len(seen)} ranks, but dp_size is {instance.dp_size}")


def _event_ports(instance: InstanceConfig) -> Iterator[tuple[str, int, tuple[str, int]]]:
    """The key, rank and (machine, port) of each socket that the settings alone determine."""
    events = instance.kv_events
    spans = events.spans_by_rank()
    size = instance.dp_size or len(spans) or 1
    for rank in (spans if len(spans) == size else range(size)) if events.enabled else ():
        span = spans.get(rank)
        for key, text, port in (
            ("endpoint", events.endpoint, span and span.port),
            ("replay_endpoint", events.replay_endpoint, span and span.replay_port),
        ):
            base = Endpoint.parse(text or "") or Endpoint("*", 0)
            if port or base.port:
                host = (span and span.host) or base.host
                host = url_host(instance.url) if is_wildcard(host) else host
                machine = "this machine" if events.bind and key == "endpoint" else machine_of(host)
                yield key, rank, (machine, (port or base.port) + rank)


def _own_event_ports(instance: InstanceConfig, path: KeyPath) -> Iterator[Problem]:
    seen: dict[tuple[str, int], str] = {}
    for key, rank, address in _event_ports(instance):
        if address[1] > 65535:
            yield Problem((*path, "kv_events", key), f"rank {rank} would use port {address[1]}, which is past 65535")
            return
        if address in seen:
            message = f"port ranges overlap: {address[1]} is both {seen[address]} and rank {rank}'s {key}"
            yield Problem((*path, "kv_events", key), f"{message}; keep the bases at least dp_size apart")
            return
        seen[address] = f"rank {rank}'s {key}"


def _shared_event_ports(instances: dict[KeyPath, InstanceConfig]) -> Iterator[Problem]:
    owners: dict[tuple[str, int], InstanceConfig] = {}
    for path, instance in instances.items():
        for key, _, address in _event_ports(instance):
            if (other := owners.setdefault(address, instance)) is not instance:
                # With one HTTP port for each rank, instances rightly share a base and add different ranks to it.
                certain = any(one.dp_size or one.kv_events.ranks for one in (instance, other))
                message = f"port ranges overlap: {address[1]} on {address[0]} also belongs to {instance_id(other)}"
                proviso = "" if certain else ", unless they are different ranks of one deployment"
                yield Problem((*path, "kv_events", key), message + proviso, fatal=certain)
                break


def _repeats(values: Iterable[tuple[KeyPath, str | None]], noun: str) -> Iterator[Problem]:
    first: dict[str, KeyPath] = {}
    for path, value in values:
        if value is not None and first.setdefault(value, path) != path:
            yield Problem(path, f"duplicate {noun} {quoted(value)}; see {Problem(first[value][:-1], '').describe()}")


def _host(host: str | None, path: KeyPath) -> Iterator[Problem]:
    if host is not None and not is_host(host):
        yield Problem(path, f"{quoted(host)} is not a host; give a name or an address with no port or brackets")


def _key(key: str | None, path: KeyPath) -> Iterator[Problem]:
    if key is not None and not _HEADER_SAFE.fullmatch(key):
        yield Problem(path, "a key travels in a header, so it must be ASCII with no spaces")


def _readable(file: str | None, path: KeyPath) -> Iterator[Problem]:
    if file is None:
        return
    try:
        if Path(file).exists() and not Path(file).is_file():
            raise OSError(0, "not a file")
        Path(file).open("rb").close()
    except (OSError, ValueError) as error:
        yield Problem(path, f"cannot read {quoted(file)}: {getattr(error, 'strerror', 'not a file name')}")


def _writable(file: str | None, path: KeyPath) -> Iterator[Problem]:
    if file is None:
        return
    if not _is_folder(folder := Path(file).parent):
        yield Problem(path, f"the folder {quoted(str(folder))} does not exist, or is closed to this user")
    elif _is_folder(Path(file)):
        yield Problem(path, f"{quoted(file)} is a folder; name a file in it")


def _is_folder(path: Path) -> bool:
    """`is_dir` raises for a name that is too long, and under a folder that this user may not enter."""
    try:
        return path.is_dir()
    except OSError:
        return False


def _authority(file: str | None, path: KeyPath) -> Iterator[Problem]:
    problems = list(_readable(file, path))
    yield from problems
    if file is not None and not problems:
        try:
            ssl.create_default_context(cafile=file)
        except ssl.SSLError:
            yield Problem(path, f"{quoted(file)} holds no PEM certificate")


def _certificate(tls: Tls | None, path: KeyPath) -> Iterator[Problem]:
    if tls is None:
        return
    problems = [*_readable(tls.cert_file, (*path, "cert_file")), *_readable(tls.key_file, (*path, "key_file"))]
    yield from problems
    if not problems:
        try:
            server_context(tls.cert_file, tls.key_file)
        except ssl.SSLError:
            yield Problem(path, "cert_file and key_file must be a PEM certificate and its key, with no passphrase")
