"""Runs Envoy on loopback with the config that docs/gateway.md gives, for the benchmarks and the tests."""

import json
import os
import shutil
import socket
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from coordinator.config.schema import LOOPBACK
from coordinator.demo.launch import Server

ROOT = Path(__file__).resolve().parent.parent
CONFIG_FLAG = "--config-yaml"
PICKER = "kv-coordinator:picker"
"""The benchmarks' name for Envoy with our endpoint picker."""


def find() -> str:
    found = shutil.which("envoy", path=f"{ROOT / '.tools' / 'bin'}{os.pathsep}{os.environ['PATH']}")
    if found is None:
        raise SystemExit("envoy is not installed; run .ci/tools")
    return found


def settings(port: int, picker_port: int, engine_ports: Iterable[int]) -> dict[str, Any]:
    config = yaml.safe_load((ROOT / "deploy/gateway/envoy.yaml").read_text())
    (listener,), (engines, picker) = config["static_resources"]["listeners"], config["static_resources"]["clusters"]
    listener["address"] = _address(port)
    for cluster, ports in ((engines, engine_ports), (picker, [picker_port])):
        endpoints = [{"endpoint": {"address": _address(each)}} for each in ports]
        cluster["load_assignment"]["endpoints"] = [{"lb_endpoints": endpoints}]
    return config


def launch(config: dict[str, Any]) -> Server:
    """Returns once its first listener takes connections."""
    flags = ("--concurrency", 1, "--disable-hot-restart", "--log-level", "warn")
    return wait_listening(
        Server(find(), CONFIG_FLAG, json.dumps(config), *flags),
        config["static_resources"]["listeners"][0]["address"]["socket_address"]["port_value"],
    )


def wait_listening(server: Server, port: int, timeout_seconds: float = 60.0) -> Server:
    deadline = time.monotonic() + timeout_seconds
    while server.process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK, port)) == 0:
                return server
        time.sleep(0.05)
    server.stop()
    raise RuntimeError(f"Envoy did not start:\n{server.output()[-4000:]}")


def _address(port: int) -> dict[str, Any]:
    return {"socket_address": {"address": LOOPBACK, "port_value": port}}
