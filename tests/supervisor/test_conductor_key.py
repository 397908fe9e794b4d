import msgspec
import pytest

from coordinator.config.schema import Config
from coordinator.supervisor.ports import claim_ports


def claimed(admin_key="admin-key", **conductor):
    sections = {"listen": {"port": 0}, "admin": {"port": 0, "api_key": admin_key}, "conductor": conductor}
    claim = claim_ports(msgspec.convert(sections, Config))
    claim.admin_socket.close()
    return claim.config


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
