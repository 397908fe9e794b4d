"""kv-conductor as a process."""

import asyncio
import os
import signal
import socket
import ssl
import subprocess
import sys

import httpx
import pytest
import trustme

from coordinator.conductor.cli import main
from coordinator.demo.launch import Server, free_ports
from tests.conductor.rig import Client, instance, prompt, until, wire_stored

ONE, TWO = prompt(1, 5), prompt(2, 3)


async def test_one_tls_port_serves_links_and_http_under_one_key(tmp_path, engines):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    port, engine = free_ports(), engines()
    url = f"https://127.0.0.1:{port}"
    engine.publish(wire_stored(ONE))
    flags = ("--port", port, "--tls-cert-file", pem, "--tls-key-file", pem)
    with Server.module("coordinator.conductor", *flags, env={"KV_CONDUCTOR_API_KEY": "secret"}) as server:
        await until(lambda: "listening" in server.output(), seconds=120)
        client = await Client.connect(url, api_key="secret", ca_file=str(ca))
        await client.set_fleet(instance(sources=[engine.source]))
        await until(lambda: client.cached(ONE), {0: 5})
        with httpx.Client(base_url=url, verify=ssl.create_default_context(cafile=ca), trust_env=False) as http:
            assert http.get("/health").text == "OK"
            query = {"model": "m", "block_size": 4, "token_ids": ONE}
            assert http.post("/query", json=query).status_code == 401
            assert http.get("/metrics", headers={"authorization": "Bearer wrong"}).status_code == 401
            answer = http.post("/query", json=query, headers={"authorization": "Bearer secret"})
            assert answer.json()["default"]["e"]["longest_matched"] == 20


async def test_sigterm_leaves_a_snapshot_that_the_next_process_uses(tmp_path, engines):
    port, engine = free_ports(), engines(buffer_steps=1)
    url = f"http://127.0.0.1:{port}"
    for life in range(2):
        with Server.module("coordinator.conductor", "--port", port, "--snapshot-file", tmp_path / "index") as server:
            await asyncio.to_thread(server.wait_ready, f"{url}/health")
            client = await Client.connect(url)
            await client.set_fleet(instance(sources=[engine.source]))
            if life == 0:
                await until(client.states, ["live"])
                await engine.heard()
                engine.publish(wire_stored(ONE))
                engine.publish(wire_stored(TWO))
            await until(lambda client=client: client.cached(TWO), {0: 3})
            assert await client.cached(ONE) == {0: 5}
            server.process.send_signal(signal.SIGTERM)
            assert await asyncio.to_thread(server.process.wait, 60) == 0
            assert "Traceback" not in server.output()


def test_it_bounds_headers_and_exits_with_its_parent():
    read_end, write_end = os.pipe()
    port = free_ports()
    command = [sys.executable, "-m", "coordinator.conductor", "--port", str(port), "--parent-fd", str(read_end)]
    with subprocess.Popen(command, pass_fds=[read_end], stderr=subprocess.PIPE) as process:
        try:
            assert b"listening" in process.stderr.readline()
            with socket.create_connection(("127.0.0.1", port), 30) as client:
                client.sendall(b"GET /health HTTP/1.1\r\nx: " + b"a" * (65 << 10))
                assert client.recv(12) == b"HTTP/1.1 400"
        finally:
            os.close(read_end)
            os.close(write_end)
        assert process.wait(60) == 0


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--host", "0.0.0.0"], "--allow-unauthenticated"),
        (["--port", "70000"], "--port must be"),
        (["--tls-cert-file", "a.pem"], "go together"),
        (["--tls-cert-file", "absent.pem", "--tls-key-file", "absent.key"], "cannot load the certificate absent.pem"),
        (["--snapshot-file", "."], "is a folder"),
        (["--parent-fd", "987"], "not an open file descriptor"),
        (["--pending-ttl-secs", "nan"], "--pending-ttl-secs: 'nan' is not a number of seconds"),
    ],
)
def test_bad_flags_are_explained(flags, complaint, capsys, monkeypatch):
    monkeypatch.delenv("KV_CONDUCTOR_API_KEY", raising=False)
    with pytest.raises(SystemExit) as stopped:
        main(["--port", str(free_ports()), *flags])
    assert stopped.value.code == 2
    assert complaint in capsys.readouterr().err


def test_a_parent_descriptor_that_is_no_pipe_is_explained(tmp_path, capsys):
    with (tmp_path / "file").open("w") as file, pytest.raises(SystemExit):
        main(["--port", str(free_ports()), "--parent-fd", str(file.fileno())])
    assert "is not a pipe" in capsys.readouterr().err


def test_a_taken_port_is_explained():
    port = free_ports()
    with socket.create_server(("127.0.0.1", port)), pytest.raises(SystemExit, match=f"cannot listen on .* {port}"):
        main(["--port", str(port)])
