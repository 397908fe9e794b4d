"""Keys, TLS, rate limits and tenants."""

import subprocess
import sys
import time

import httpx
import pytest

from tests.support.client import CHAT, MESSAGES, prose, request_body
from tests.support.serving import Coordinator, model_of
from tests.support.waiting import eventually


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_clients_need_a_key_and_it_stays_with_us(serve, vllm, model):
    engine = vllm()
    coordinator = serve(engine, api_keys=[{"name": "team", "key": "team-secret"}])
    body = request_body(CHAT, model, "Hello")
    for headers in (None, bearer("wrong"), bearer(""), bearer("team-secre"), bearer("é")):
        reply = coordinator.post(CHAT, body, headers)
        assert reply.status == 401
        assert reply.error["error"]["message"]
    assert coordinator.open("/v1/models", None, method="GET").finish().status == 401
    assert coordinator.open("/health", None, method="GET").finish().status == 200
    assert not engine.requests
    assert coordinator.post(CHAT, body, bearer("team-secret")).status == 200
    assert coordinator.post(MESSAGES, body, {"x-api-key": "team-secret"}).status == 200
    assert "team-secret" not in str([received.headers for received in engine.requests]) + coordinator.log()


def test_each_key_has_one_rate_limit_across_the_front_ends(serve, vllm, model):
    slow = {"name": "slow", "key": "slow-secret", "requests_per_second": 0.01, "burst": 6}
    coordinator = serve(vllm(), api_keys=[slow, {"name": "free", "key": "free-secret"}])
    body = request_body(CHAT, model, "Hello")
    replies = []
    for _ in range(24):
        replies.append(coordinator.post(CHAT, body, bearer("slow-secret")))
        time.sleep(0.02)
    statuses = [reply.status for reply in replies]
    assert statuses[:6] == [200] * 6
    assert statuses.count(429) >= 16, "front ends learn of each other's requests a moment later"
    assert float(replies[-1].headers["retry-after"]) > 0
    assert coordinator.post(CHAT, body, bearer("free-secret")).status == 200


def test_tenants_cannot_probe_each_others_prompts(serve, vllm, model):
    keys = [{"name": name, "key": f"{name}-secret", "cache_salt": f"{name}-salt"} for name in ("red", "blue")]
    coordinator = serve(vllm(), api_keys=[*keys, {"name": "plain", "key": "plain-secret"}])
    body = request_body(CHAT, model, prose(200))
    coordinator.post(CHAT, body, bearer("red-secret"))
    again = coordinator.post(CHAT, body, bearer("red-secret"))
    assert again.predicted == again.reported == 224
    for key, more in [("blue", {}), ("blue", {"cache_salt": "red-salt"}), ("plain", {})]:
        other = request_body(CHAT, model, prose(200)) if more else body
        coordinator.post(CHAT, other, bearer("red-secret"))
        reply = coordinator.post(CHAT, other | more, bearer(f"{key}-secret"))
        # Blue's own earlier request holds the template's opening, which is one block.
        assert max(reply.predicted, reply.reported) <= (16 if more else 0)


def test_both_listeners_speak_tls_and_the_admin_port_has_its_own_key(vllm, certificates, model):
    engine = vllm()
    with Coordinator(
        tls=certificates.client,
        models=[model_of(engine)],
        listen={"tls": certificates.files},
        admin={"tls": certificates.files, "api_key": "admin-secret"},
        api_keys=[{"name": "team", "key": "team-secret"}],
    ) as coordinator:
        body = request_body(CHAT, model, "Hello", stream=True)
        reply = coordinator.wait_serving(engine).post(CHAT, body, bearer("team-secret"))
        assert reply.text == engine.expected_text(CHAT, body, 4)
        assert coordinator.post(CHAT, body, bearer("admin-secret")).status == 401
        with httpx.Client(base_url=coordinator.admin_url, verify=certificates.client, trust_env=False) as stranger:
            for method, path in [("GET", "/instances"), ("POST", "/explain"), ("DELETE", f"/instances/{engine.id}")]:
                assert stranger.request(method, path).status_code == 401
                assert stranger.request(method, path, headers=bearer("team-secret")).status_code == 401
            assert stranger.get("/readyz").status_code == 200
            with pytest.raises(httpx.TransportError):
                stranger.get(coordinator.url.replace("https", "http") + "/health")
        eventually(lambda: coordinator.metric("requests_total", status="200") == 1)


@pytest.mark.parametrize("section", ["admin", "conductor"])
def test_leaving_loopback_without_a_key_needs_an_explicit_setting(tmp_path, section):
    def check(settings):
        (tmp_path / "fleet.yaml").write_text(f"{section}: {{host: 0.0.0.0{settings}}}\nmodels: [{{name: m}}]\n")
        arguments = [sys.executable, "-m", "coordinator", "check", "--config", tmp_path / "fleet.yaml"]
        return subprocess.run(arguments, capture_output=True, text=True, timeout=60)

    refused = check("")
    assert refused.returncode == 2
    assert "allow_unauthenticated" in refused.stderr
    assert check(", allow_unauthenticated: true").returncode == 0
