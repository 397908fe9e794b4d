"""Runs a coordinator of the doctor's own for as long as an examination takes."""

import asyncio
import secrets

from msgspec.structs import replace

from coordinator.config.schema import Admin, ClientKey, Conductor, Config, Logging, Telemetry
from coordinator.doctor.examination import examine
from coordinator.doctor.findings import Report
from coordinator.process.file_limit import raise_file_limit
from coordinator.process.logs import configure_logging
from coordinator.supervisor.conductors import ConductorProcess
from coordinator.supervisor.ports import claim_ports
from coordinator.supervisor.runtime import Runtime


async def examine_privately(config: Config) -> Report:
    """Raises OSError. It shares no port, conductor or file with a coordinator that is running on the same config."""
    config = replace(
        config,
        # The host is kept because decode instances call back to it; nobody has the key.
        listen=replace(config.listen, port=0, callback_port=0, processes=1, tls=None, team_header=None),
        api_keys=(ClientKey(name="nobody", key=secrets.token_hex(16)),),
        admin=Admin(port=0),
        conductor=Conductor(),
        telemetry=Telemetry(),
        logging=Logging(level="error"),
    )
    configure_logging("doctor", config.logging)
    raise_file_limit()
    claim = claim_ports(config)
    claim.admin_socket.close()
    fatal: list[str] = []
    runtime = Runtime(claim.config, ConductorProcess(claim.config), fatal.append)
    try:
        runtime.start_children()
        runtime.start()
        while not runtime.started:
            if fatal:
                raise OSError(fatal[0])
            await asyncio.sleep(0.05)
        return await examine(runtime)
    finally:
        await runtime.stop_children(grace_seconds=0)
        await runtime.close()
