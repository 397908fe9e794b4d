"""The admin API does what its OpenAPI document and its page say, whatever it is sent."""

import re
from pathlib import Path

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import positive_data_acceptance

from coordinator.admin.app import create_app
from coordinator.config.schema import Admin, Config, InstanceConfig, ModelConfig
from coordinator.supervisor.runtime import Runtime
from engine_adapters.discovery.facts import EngineFacts

DOCS = Path(__file__).parents[2] / "docs"


def quiet_app():
    """Its runtime is never started, so the addresses that the generator invents are never contacted."""
    model = ModelConfig(name="m", instances=(InstanceConfig(url="http://e", id="0"),))
    runtime = Runtime(Config(admin=Admin(allow_unauthenticated=True), models=(model,)))
    runtime.membership.discovered(runtime.membership.members["0"], EngineFacts())
    return create_app(runtime)


ROUTES = [f"{method.upper()} {path}" for path, methods in quiet_app().openapi()["paths"].items() for method in methods]


@pytest.fixture(scope="module")
def api():
    return schemathesis.openapi.from_asgi("/openapi.json", quiet_app())


@pytest.mark.parametrize("route", ROUTES)
def test_replies_match_the_document(api, route):
    method, path = route.split()
    operation = api[path][method]
    modes = (
        list(GenerationMode) if method in ("POST", "PATCH") or route == "GET /requests" else [GenerationMode.POSITIVE]
    )

    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]))
    @settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
    def check(case):
        response = case.call()
        # With no children, some routes rightly answer 503. A URL's rules are beyond what a JSON Schema can say.
        assert response.status_code < 500 or response.status_code == 503
        case.validate_response(response, excluded_checks=[not_a_server_error, positive_data_acceptance])

    check()


def test_every_route_is_on_the_page():
    assert set(ROUTES) <= set(re.findall(r"`((?:GET|POST|PATCH|DELETE) /[^`?]*)", (DOCS / "admin-api.md").read_text()))
