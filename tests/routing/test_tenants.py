import pytest

from coordinator.config.schema import ClientKey
from coordinator.core.errors import RoutingError
from coordinator.routing.tenants import ApiKeys, effective_salt

KEY = ClientKey(name="team", key="secret", requests_per_second=2, burst=3, cache_salt="t")


@pytest.fixture
def access():
    access = ApiKeys()
    access.configure([KEY])
    return access


def admitted(access, now):
    try:
        access.admit(KEY, now)
    except RoutingError as error:
        assert error.code == "rate_limit_exceeded" and error.retry_after_seconds > 0
        return False
    return True


def test_a_key_is_taken_from_either_header(access):
    assert access.identify(b"bearer secret", None) == access.identify(b"Bearer other", b"secret") == KEY
    with pytest.raises(RoutingError):
        access.identify(b"Basic secret", b"")


def test_the_burst_is_spent_and_then_refills_at_the_rate(access):
    assert [admitted(access, 0) for _ in range(4)] == [True, True, True, False]
    access.configure([KEY])
    assert [admitted(access, 1) for _ in range(3)] == [True, True, False]


def test_other_front_ends_spend_the_same_allowance(access):
    for _ in range(5):
        access.used_elsewhere("team", 0)
    assert [admitted(access, 1), admitted(access, 1.5)] == [False, True]


def test_a_client_cannot_choose_another_tenants_salt():
    assert effective_salt(KEY, "theirs") not in ("theirs", "t", effective_salt(KEY, "mine"))
    assert effective_salt(None, "theirs") == "theirs"
