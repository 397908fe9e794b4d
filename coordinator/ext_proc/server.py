"""The picker's gRPC ports: the ext_proc service, and the health service."""

import asyncio
import contextlib
import logging
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from coordinator.config.schema import Picker, Tls
from coordinator.ext_proc.service import ExternalProcessor
from coordinator.proxy.errors import ApiError
from engine_adapters.discovery.addresses import host_port
from engine_adapters.tls import server_context

log = logging.getLogger(__name__)

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
FLUSH_SECONDS = 1.0
_OPTIONS = (
    # A gateway can pass on a whole body in one message, and `listen.max_body_bytes` gives the better error.
    ("grpc.max_receive_message_length", 1 << 30),
    # By default, gRPC cancels calls at random when more than a thousand arrive at once.
    ("grpc.server.max_pending_requests", 1 << 16),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
    # Envoy pings its connections, idle or not, if it is told to keep them alive.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
)


class PickerServer:
    """Listens for gateways. Several front ends share its ports, as they share the inference port."""

    def __init__(self, processor: ExternalProcessor) -> None:
        self._processor = processor
        self._health = health.aio.HealthServicer()
        self._server: grpc.aio.Server | None = None
        self._health_server: grpc.aio.Server | None = None
        self._certificate: grpc.ServerCertificateConfiguration
        """With TLS, gRPC asks for it at each new connection."""

    async def start(self, settings: Picker) -> None:
        """Raises OSError."""
        await self._health.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        self._server = server = self._new_server(settings.host, settings.port, settings.tls)
        process: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_stream_rpc_method_handler(self._processor.process)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, {"Process": process})])
        await server.start()
        if settings.health_port is not None:
            self._health_server = self._new_server(settings.host, settings.health_port, None)
            await self._health_server.start()

    async def set_ready(self, is_ready: bool) -> None:
        answers = health_pb2.HealthCheckResponse
        for name in ("", "readiness", SERVICE):
            await self._health.set(name, answers.SERVING if is_ready else answers.NOT_SERVING)

    def renew_certificate(self, tls: Tls) -> None:
        try:
            self._certificate = _read_certificate(tls)
        except OSError as error:
            log.warning("keeping the picker's old certificate: %s", error)

    async def drain(self, grace_seconds: float) -> None:
        """Takes no new calls, and gives the open ones this long."""
        if (server := self._server) is None:
            return
        await self.set_ready(False)
        stopping = asyncio.create_task(server.stop(grace_seconds + 2 * FLUSH_SECONDS))
        await self._calls_ended(grace_seconds)
        for exchange in filter(None, list(self._processor.calls.values())):
            exchange.interrupt(ApiError(503, "shutting_down", "the coordinator is shutting down", 1))
        await self._calls_ended(FLUSH_SECONDS)
        # A watch of the health service never ends by itself.
        await asyncio.wait([stopping], timeout=FLUSH_SECONDS)
        if self._health_server is not None:
            await self._health_server.stop(None)

    async def _calls_ended(self, timeout_seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                while self._processor.calls:
                    await asyncio.sleep(0.02)

    def _new_server(self, host: str, port: int, tls: Tls | None) -> grpc.aio.Server:
        server, address = grpc.aio.server(options=_OPTIONS), host_port(host, port)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        try:
            if tls is None:
                server.add_insecure_port(address)
            else:
                self._certificate = _read_certificate(tls)
                server.add_secure_port(
                    address, grpc.dynamic_ssl_server_credentials(self._certificate, lambda: self._certificate)
                )
        except (OSError, RuntimeError) as error:
            raise OSError(f"the picker cannot listen on {address}: {error}") from None
        return server


def _read_certificate(tls: Tls) -> grpc.ServerCertificateConfiguration:
    """Raises OSError, also for a pair that is only half written."""
    server_context(tls.cert_file, tls.key_file)
    pair = Path(tls.key_file).read_bytes(), Path(tls.cert_file).read_bytes()
    return grpc.ssl_server_certificate_configuration([pair])
