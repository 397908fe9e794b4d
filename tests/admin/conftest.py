import httpx
import msgspec
import pytest

from coordinator.admin.app import create_app
from coordinator.config.schema import Config
from coordinator.supervisor.runtime import Runtime


@pytest.fixture
def admin():
    """admin(**sections) gives a client and the runtime behind it. That is never started, so it contacts nothing."""

    def make(**sections):
        runtime = Runtime(msgspec.convert(sections, Config))
        return httpx.AsyncClient(
            transport=httpx.ASGITransport(create_app(runtime)), base_url="http://127.0.0.1"
        ), runtime

    return make
