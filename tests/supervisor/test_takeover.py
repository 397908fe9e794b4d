"""Replacing `serve`, with real processes under load."""

import http.client
import json
import shutil
import socket
import ssl
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import trustme
import yaml

from coordinator.config.schema import Config
from coordinator.demo.launch import Server, free_ports
from coordinator.supervisor.ports import InheritedPorts, PortError, claim_ports
from tests.support.client import CHAT, Call, request_body
from tests.support.exchange import Fault
from tests.support.serving import Coordinator, model_of
from tests.support.traffic import Traffic
from tests.support.vllm import Vllm
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a takeover needs Linux")

BODY = request_body(CHAT, "model", "Hello", stream=True)
FIRST_RELEASE = "f582958"


@pytest.fixture(scope="module")
def engines(smol_tokenizer):
    both = [Vllm(smol_tokenizer).start() for _ in range(2)]
    yield both
    for engine in both:
        engine.kill()


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(scope="module")
def client_tls(authority):
    return ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())


@pytest.fixture(scope="module")
def coordinator(engines, authority, client_tls, tmp_path_factory):
    """Its `server` is whichever process holds the ports now."""
    pem = str(tmp_path_factory.mktemp("tls") / "server.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    secure = {"tls": {"cert_file": pem, "key_file": pem}}
    listen = secure | {"drain_delay_seconds": 3600}
    with Coordinator(models=[model_of(engines[0])], listen=listen, admin=secure, tls=client_tls) as coordinator:
        yield coordinator.wait_serving(engines[0])
        coordinator.server.stop(0)


def serve(config_file, *flags):
    return Server.module("coordinator", "serve", "--config", config_file, *flags)


def test_a_second_serve_is_told_who_holds_the_port_and_how_to_replace_it(coordinator):
    pid = coordinator.server.process.pid
    with serve(coordinator.config_file, "--admin-port", free_ports()) as second:
        assert second.process.wait(60) == 1
        assert f"in use by another serve (process {pid}); change listen.port (--port), or" in second.output()
    assert coordinator.post(CHAT, BODY).status == 200


@pytest.mark.parametrize("setting", ["conductor.port", "listen.callback_port"])
def test_a_takeover_is_refused_if_it_needs_a_port_that_cannot_be_shared(setting):
    section, key = setting.split(".")
    with socket.create_server(("127.0.0.1", 0)) as inference, socket.create_server(("127.0.0.1", 0)) as taken:
        config = msgspec.convert({section: {key: taken.getsockname()[1]}}, Config)
        with pytest.raises(PortError, match=f"a takeover cannot share that port.* another {setting}"):
            claim_ports(config, InheritedPorts([inference], inference))


def test_a_serve_that_reaches_no_engine_leaves_the_old_one_serving(coordinator, engines, tmp_path):
    config = yaml.safe_load(coordinator.config_file.read_text())
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        config["models"][0]["instances"] = [{"url": f"http://127.0.0.1:{closed.getsockname()[1]}"}]
        (tmp_path / "wrong.yaml").write_text(yaml.safe_dump(config))
        with Traffic(coordinator, engines[0], clients=1), serve(tmp_path / "wrong.yaml", "--take-over") as second:
            assert second.process.wait(120) == 1
            assert "goes on serving: no instance of model is serving" in second.output()
    assert coordinator.probe("/readyz") == coordinator.post(CHAT, BODY).status == 200


def test_a_serve_whose_file_has_lost_its_keys_does_not_take_over(coordinator, tmp_path):
    config = yaml.safe_load(coordinator.config_file.read_text())
    del config["listen"]["allow_unauthenticated"]
    (tmp_path / "keyless.yaml").write_text(yaml.safe_dump(config))
    coordinator.reload(api_keys=[{"name": "team", "key": "team-key"}])
    try:
        with serve(tmp_path / "keyless.yaml", "--take-over") as second:
            assert second.process.wait(60) == 1
            assert "api_keys is gone" in second.output()
        eventually(lambda: "ended without taking over" in coordinator.log().rpartition("reloaded")[2])
        eventually(lambda: coordinator.post(CHAT, BODY).status == 401)
    finally:
        coordinator.reload()
    eventually(lambda: coordinator.post(CHAT, BODY).status == 200)


def test_a_takeover_fails_no_request_and_keeps_what_the_admin_api_was_told(coordinator, engines, client_tls):
    listed, added = engines
    assert coordinator.admin.post("/instances", json=added.config()).status_code == 201
    coordinator.wait_serving(added)
    assert coordinator.admin.post(f"/instances/{listed.id}/cordon").status_code == 200
    added.script(Fault(hold_at=2))
    stream = coordinator.open(CHAT, BODY).first_token()
    idle = http.client.HTTPSConnection(coordinator.url.removeprefix("https://"), timeout=60, context=client_tls)
    idle.connect()

    with coordinator.server as old, Traffic(coordinator, added) as traffic:
        coordinator.server = serve(coordinator.config_file, "--take-over", "--processes", 2)
        eventually(lambda: "stopping;" in old.output(), 120)
        traffic.wait_for(20)
        idle.request("POST", CHAT, json.dumps(BODY), {"content-type": "application/json"})
        with idle.getresponse() as reply:
            assert (reply.status, reply.headers["connection"]) == (200, "close") and b"[DONE]" in reply.read()
        added.release()
        assert stream.finish().text == added.expected_text(CHAT, BODY, 4)
        assert old.process.wait(60) == 0
        traffic.wait_for(20)
    assert {reply.rank[0] for reply in traffic.completed} == {added.id}
    assert (coordinator.state(listed), coordinator.report(added)["source"]) == ("cordoned", "admin")


def test_after_sigterm_it_serves_on_unready_until_a_plain_serve_takes_the_ports(coordinator, engines):
    with coordinator.server as old, Traffic(coordinator, *engines) as traffic:
        old.process.terminate()
        eventually(lambda: coordinator.probe("/readyz") == 503)
        traffic.wait_for(10)
        assert traffic.completed[-1].headers["connection"] == "close"
        coordinator.server = serve(coordinator.config_file)
        assert old.process.wait(120) == 0
        traffic.wait_for(10)
    assert coordinator.probe("/readyz") == 200

    coordinator.reload(listen={"drain_delay_seconds": 0.2})
    coordinator.server.process.terminate()
    assert coordinator.server.process.wait(60) == 0


def test_a_serve_of_the_first_release_is_found_and_replaced(engines, tmp_path):
    archive = ["git", "-C", Path(__file__).parents[2], "archive", FIRST_RELEASE, "coordinator", "engine_adapters"]
    if not shutil.which("git") or (files := subprocess.run(archive, capture_output=True)).returncode:
        pytest.skip("this checkout has no history")
    subprocess.run(["tar", "-xC", tmp_path], input=files.stdout, check=True)
    url, admin_port = f"http://127.0.0.1:{(port := free_ports())}", free_ports()
    flags = ["serve", "--engine", engines[0].url, "--port", port, "--admin-port", admin_port]
    client = SimpleNamespace(post=lambda path, body: Call(url, path, body).finish())
    with Server("env", "-C", tmp_path, f"PYTHONPATH={tmp_path}", sys.executable, "-m", "coordinator", *flags) as old:
        old.wait_ready(f"http://127.0.0.1:{admin_port}/readyz")
        with (
            Server.module("coordinator", *flags, "--take-over") as new,
            Traffic(client, engines[0]) as traffic,
        ):
            eventually(lambda: old.process.poll() is not None or new.process.poll() is not None, 120)
            if "the right to trace it" in new.output():
                pytest.skip("this user may not trace its own processes")
            assert old.process.poll() == 0, new.output()
            traffic.wait_for(10)
            new.wait_ready(f"http://127.0.0.1:{admin_port}/readyz")
