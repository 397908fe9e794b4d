"""A front end that is also an endpoint picker."""

import asyncio
import socket
from collections.abc import Sequence

from coordinator.config.schema import Listen
from coordinator.ext_proc.forwarder import GatewayForwarder
from coordinator.ext_proc.server import PickerServer
from coordinator.ext_proc.service import ExternalProcessor
from coordinator.ipc.front_end import Configure, Listening
from coordinator.proxy.process import FrontEnd


class PickerFrontEnd(FrontEnd):
    """Answers gateways beside the inference port. Both share one routing core, and so its teams and metrics."""

    def __init__(self, own: Sequence[socket.socket] = (), siblings: Sequence[socket.socket] = ()) -> None:
        super().__init__(own, siblings)
        self._picker = PickerServer(ExternalProcessor(self._proxy.add_app(GatewayForwarder), self._proxy.http))

    def _configure(self, message: Configure) -> None:
        super()._configure(message)
        self._spawn(self._picker.set_ready(message.is_ready and not self._stop.is_set()))
        if (settings := message.config.picker) is not None and settings.tls is not None:
            self._picker.renew_certificate(settings.tls)

    async def _listen(self, listen: Listen) -> None:
        settings = self._proxy.core.config.picker
        assert settings is not None
        try:
            await self._picker.start(settings)
        except OSError as error:
            self._supervisor.send(Listening(str(error)))
            self._stop.set()
        else:
            await super()._listen(listen)

    async def _drain(self) -> None:
        grace_seconds = self._proxy.core.config.listen.shutdown_grace_seconds
        await asyncio.gather(super()._drain(), self._picker.drain(grace_seconds))
