import asyncio

import httpx
import msgspec
import pytest

from coordinator.config.schema import Config
from coordinator.demo.launch import free_ports
from coordinator.supervisor.conductors import ConductorProcess
from coordinator.supervisor.ports import claim_ports


def claimed(admin_key="admin-key", **conductor):
    sections = {"listen": {"port": 0}, "admin": {"port": 0, "api_key": admin_key}, "conductor": conductor}
    claim = claim_ports(msgspec.convert(sections, Config))
    claim.admin_socket.close()
    return claim.config


async def test_our_own_conductor_on_a_chosen_port_demands_the_admin_key():
    config = claimed(port=free_ports())
    conductor = ConductorProcess(config)
    await conductor.start()
    try:
        async with httpx.AsyncClient(base_url=config.conductor.urls[0], trust_env=False, timeout=60) as client:
            while True:
                try:
                    assert (await client.get("/workers")).status_code == 401
                    break
                except httpx.ConnectError:
                    await asyncio.sleep(0.05)
            assert (await client.get("/workers", headers={"authorization": "Bearer admin-key"})).status_code == 200
    finally:
        await conductor.stop(0)
        conductor.exited()


def test_on_a_picked_port_its_key_is_random_so_front_ends_never_hold_the_admin_key():
    assert len({claimed().conductor.api_key, claimed().conductor.api_key, "admin-key", None}) == 4


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"api_key": "own"}, "own"),
        ({"allow_unauthenticated": True}, None),
        ({"urls": ["http://conductor"]}, None),
        ({"admin_key": None}, None),
    ],
)
def test_settings_that_say_otherwise_win(settings, key):
    assert claimed(**settings).conductor.api_key == key
