"""Lists and watches pods and pools through `kubernetes_asyncio`, which knows every way to log in to a cluster."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import msgspec
from kubernetes_asyncio import client, config

from coordinator.config.schema import Kubernetes
from coordinator.fleet.sources.kubernetes.pod import Pod, PodList
from coordinator.fleet.sources.kubernetes.pool import (
    GROUP,
    PLURAL,
    VERSION,
    InferencePool,
    PoolError,
    PoolList,
    PoolSpec,
)

Kind = TypeVar("Kind", Pod, InferencePool)

NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
PAGE_PODS = 500
CONNECT_SECONDS = 5.0
LOGIN_SECONDS = 30.0
"""For a kubeconfig's credential plug-in."""
LIST_SECONDS = 60.0
WATCH_SECONDS = 60
"""The server ends each watch after this long, so a connection that died in silence is noticed soon after."""


class KubernetesError(Exception):
    """The API server refused a call."""

    def __init__(self, code: int, message: str, kind: str = "pods") -> None:
        advice = {401: "; check the token or the kubeconfig", 403: f'; grant "list" and "watch" on {kind}'}.get(
            code, ""
        )
        super().__init__(f"the API server answered {code}: {message[:500]}{advice}")
        self.code = code


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Failure(msgspec.Struct):
    code: int = 0
    message: str = ""


class Pods:
    """Lists and watches the pods that match a selector, and the InferencePools of their namespace.

    Replies are decoded here: the library's models would build every field of every pod, on the event loop.
    """

    def __init__(self, session: Any, namespace: str, selector: str) -> None:
        self.namespace = namespace
        self.selector = selector
        custom = client.CustomObjectsApi(session)
        self._calls: dict[str, Callable[..., Any]] = {
            "pods": partial(client.CoreV1Api(session).list_namespaced_pod, namespace),
            PLURAL: partial(custom.list_namespaced_custom_object, GROUP, VERSION, namespace, PLURAL),
        }

    async def list(self) -> tuple[dict[str, Pod], str]:
        """The pods by name, and the version from which to watch."""
        pods: dict[str, Pod] = {}
        paging: dict[str, str] = {}
        while True:
            async with self._request(
                "pods", LIST_SECONDS, label_selector=self.selector, limit=PAGE_PODS, **paging
            ) as reply:
                page = msgspec.json.decode(await reply.read(), type=PodList)
            pods |= {pod.name: pod for pod in page.items or ()}
            if not page.metadata.next_page:
                return pods, page.metadata.resource_version
            paging = {"_continue": page.metadata.next_page}

    def watch(self, version: str) -> contextlib.AbstractAsyncContextManager[AsyncIterator[tuple[str, Pod]]]:
        return self._watch("pods", Pod, version, label_selector=self.selector, allow_watch_bookmarks=True)

    async def pools(self) -> PoolList:
        try:
            async with self._request(PLURAL, LIST_SECONDS) as reply:
                return msgspec.json.decode(await reply.read(), type=PoolList)
        except KubernetesError as error:
            if error.code != 404:
                raise
        raise PoolError(f"the cluster has no InferencePool in {GROUP}/{VERSION}; install the extension's definitions")

    async def pool_changed(self, name: str, spec: PoolSpec | None, version: str) -> bool:
        """Waits until the pool is gone or has another spec. False if the server ends the watch before then."""
        async with self._watch(PLURAL, InferencePool, version, field_selector=f"metadata.name={name}") as changes:
            async for change, pool in changes:
                if change == "DELETED" or pool.spec != spec:
                    return True
        return False

    @contextlib.asynccontextmanager
    async def _watch(
        self, plural: str, kind: type[Kind], version: str, **options: object
    ) -> AsyncIterator[AsyncIterator[tuple[str, Kind]]]:
        options |= {"watch": True, "resource_version": version, "timeout_seconds": WATCH_SECONDS}
        async with self._request(plural, WATCH_SECONDS + CONNECT_SECONDS, **options) as reply:
            yield (_change(line, kind) async for line in reply.content if line.endswith(b"\n"))

    @contextlib.asynccontextmanager
    async def _request(
        self, plural: str, total_seconds: float, **options: object
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        reply = await self._calls[plural](
            _preload_content=False,
            _request_timeout=aiohttp.ClientTimeout(total=total_seconds, connect=CONNECT_SECONDS),
            **options,
        )
        with contextlib.closing(reply):
            if reply.status != 200:
                raise KubernetesError(reply.status, _failure(await reply.read()).message or reply.reason or "", plural)
            yield reply


def _change(line: bytes, kind: type[Kind]) -> tuple[str, Kind]:
    event = msgspec.json.decode(line, type=_Event)
    if event.type == "ERROR":
        failure = _failure(bytes(event.object))
        raise KubernetesError(failure.code, failure.message)
    return event.type, msgspec.json.decode(event.object, type=kind)


def _failure(body: bytes) -> _Failure:
    try:
        return msgspec.json.decode(body, type=_Failure)
    except msgspec.DecodeError:
        return _Failure()


@contextlib.asynccontextmanager
async def connect(settings: Kubernetes) -> AsyncIterator[Pods]:
    """Credentials are read anew each time, so a rotated token or kubeconfig is picked up."""
    access = client.Configuration()
    file = settings.kubeconfig or os.environ.get("KUBECONFIG") or None
    if file is None and settings.context is None and os.environ.get("KUBERNETES_SERVICE_HOST"):
        config.load_incluster_config(access)
        namespace = settings.namespace or NAMESPACE_FILE.read_text().strip()
    else:
        async with asyncio.timeout(LOGIN_SECONDS):
            loader = await config.load_kube_config(file, settings.context, access, persist_config=False)
        namespace = settings.namespace or loader.current_context["context"].get("namespace") or "default"
    async with client.ApiClient(access) as session:
        yield Pods(session, namespace, settings.selector or "")
