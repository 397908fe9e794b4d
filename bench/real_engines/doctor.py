"""`kv-coordinator doctor` against real engines that are set up rightly, and wrongly in nine ways."""

import contextlib
import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Set
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import httpx
import yaml

from bench.real_engines.engines import RealEngine, RealVllm
from bench.real_engines.fleet import SMALL_CACHE_TOKENS, Setup, engine_flags, require
from bench.real_engines.install import MODEL
from coordinator.config.schema import LOOPBACK
from coordinator.demo.launch import free_ports, local_url

UNPINNED = {"route_unpinned"}
OTHER_TOKENIZER = "openai-community/gpt2"
OTHER_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


@contextlib.contextmanager
def _without_headers(url: str) -> Iterator[str]:
    """A proxy that drops the rank header, as a gateway in front of an engine may."""

    class Forward(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            reply = client.request(self.command, url + self.path, content=body)
            self.send_response(reply.status_code)
            self.send_header("content-type", reply.headers.get("content-type", "text/plain"))
            self.send_header("content-length", str(len(reply.content)))
            self.end_headers()
            self.wfile.write(reply.content)

        do_POST = do_GET

        def log_message(self, format: str, *args: object) -> None:
            pass

    with (
        httpx.Client(headers={"content-type": "application/json"}, timeout=300) as client,
        ThreadingHTTPServer((LOOPBACK, free_ports()), Forward) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield local_url(server.server_port)
        finally:
            server.shutdown()


def _misdiagnosis(expected: set[str], *flags: object, also_true: Set[str] = frozenset()) -> list[str]:
    """Empty if the doctor names these causes, and no others but those that are also true."""
    command = [sys.executable, "-m", "coordinator", "doctor", "--json", "--strict", *map(str, flags)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    instances = json.loads(result.stdout)["instances"] if result.stdout else []
    faults = [finding for each in instances for finding in each["findings"] if finding["status"] != "ok"]
    right = {fault["cause"] for fault in faults} - also_true == expected and result.returncode == int(bool(expected))
    print(f"  {'right' if right else 'WRONG'}: {', '.join(sorted(expected)) or 'a sound engine'}", flush=True)
    return [] if right else [f"for {sorted(expected)}, status {result.returncode} and {faults} {result.stderr[-500:]}"]


def _configured(folder: Path, instance: dict[str, Any], **model: str) -> tuple[str, Path]:
    config = folder / "fleet.yaml"
    config.write_text(yaml.safe_dump({"models": [{"name": MODEL, "instances": [instance], **model}]}))
    return "--config", config


def _started_wrongly(folder: Path) -> list[str]:
    with contextlib.ExitStack() as stack:
        mute = RealVllm(events=False, report_cached_tokens=False, cache_tokens=SMALL_CACHE_TOKENS)
        stack.callback(mute.stop)
        uncached = stack.enter_context(RealVllm(prefix_caching=False, cache_tokens=SMALL_CACHE_TOKENS))
        stack.enter_context(mute)
        # Unless given a port, the doctor would try the conventional one, which is not ours.
        instance = {"url": mute.url, "kv_events": _ports(mute)}
        wrong = _misdiagnosis({"events_off", "cached_tokens_unreported"}, *_configured(folder, instance))
        return wrong + _misdiagnosis({"prefix_caching_off"}, "--engine", uncached.url)


def _ports(engine: RealEngine) -> dict[str, str]:
    return {"endpoint": f"tcp://*:{engine.events_port}", "replay_endpoint": f"tcp://*:{engine.replay_port}"}


def _configured_wrongly(folder: Path, engine: RealEngine) -> list[str]:
    (folder / "other.jinja").write_text(OTHER_TEMPLATE)
    closed = free_ports(2)
    # The right port, on a loopback address that the engine does not listen on. Another port would be `wrong_port`.
    ranks = [{"first": 0, "last": 0}, {"first": 1, "last": 1, "host": "127.0.0.2"}]
    cases: list[tuple[str, dict[str, Any], dict[str, str]]] = [
        ("wrong_port", {"kv_events": _ports(engine) | {"endpoint": f"tcp://*:{closed}"}}, {}),
        ("ranks_unreachable", {"kv_events": _ports(engine) | {"ranks": ranks}}, {}),
        ("wrong_block_size", {"block_size": 128}, {}),
        ("wrong_tokenizer", {}, {"tokenizer": OTHER_TOKENIZER}),
        ("different_chat_template", {}, {"chat_template": str(folder / "other.jinja")}),
    ]
    wrong = []
    for cause, instance, model in cases:
        wrong += _misdiagnosis(
            {cause}, *_configured(folder, {"url": engine.url} | instance, **model), also_true=UNPINNED
        )
    with _without_headers(engine.url) as url:
        return wrong + _misdiagnosis({"pinning_ignored"}, "--engine", url, also_true=UNPINNED)


def check_doctor(setup: Setup) -> str:
    """`doctor --strict` finds nothing wrong, but for a route that the release cannot pin."""
    unpinned = len(setup.pinned_routes) < len(setup.routes)
    wrong = _misdiagnosis(UNPINNED if unpinned else set(), *engine_flags(*setup.engines))
    require(not wrong, "\n".join(wrong))
    return "only the warning of an unpinned route" if unpinned else "no failure and no warning"


def check_faults(setup: Setup) -> str:
    """The doctor names each of nine faults of set-up, and no other."""
    with tempfile.TemporaryDirectory() as folder:
        wrong = _started_wrongly(Path(folder)) + _configured_wrongly(Path(folder), setup.engines[0])
    require(not wrong, "\n".join(wrong))
    return "each of nine faults is named, with no other"
