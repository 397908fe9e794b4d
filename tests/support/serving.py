"""Runs `kv-coordinator serve` as its users do, and looks at it only through its ports and its log."""

import re
import signal
import tempfile
from pathlib import Path
from urllib.parse import quote

import httpx
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from coordinator.demo.launch import Server, free_ports
from tests.support.client import Call
from tests.support.waiting import eventually

QUICK_HEALTH = {"interval_seconds": 0.2, "breaker_seconds": 0.5}


def model_of(*engines, **settings):
    """An entry of `models` with these stand-ins as its instances."""
    first = engines[0]
    return {"name": first.model, "tokenizer": first.tokenizer, "instances": [e.config() for e in engines]} | settings


def _merged(base, changes):
    nested = {name: base[name] | value for name, value in changes.items() if isinstance(base.get(name), dict)}
    return base | changes | nested


def _with_file_limit(open_files):
    class Limited(Server):
        def __init__(self, *command, env):
            super().__init__("sh", "-c", f'ulimit -n {open_files} && exec "$@"', "sh", *command, env=env)

    return Limited


class Coordinator:
    """Keywords are the sections of the config file; `flags` replaces the file. `tls` is a client's SSLContext."""

    def __init__(self, *, flags=None, tls=None, open_files=None, **config):
        port, admin_port = free_ports(), free_ports()
        # Tests that share a coordinator add and remove API keys by reloading.
        listen = {"port": port, "allow_unauthenticated": True}
        base = {"listen": listen, "admin": {"port": admin_port}, "health": QUICK_HEALTH}
        self._config = _merged(base, config)
        self._folder = tempfile.TemporaryDirectory()
        self.config_file = Path(self._folder.name) / "fleet.yaml"
        self.config_file.write_text(yaml.safe_dump(self._config))
        self.url, self.admin_url = (
            f"{'https' if 'tls' in section else 'http'}://127.0.0.1:{section['port']}"
            for section in (self._config["listen"], self._config["admin"])
        )
        self._tls = tls
        self._zero = {}
        self._calls = []
        key = self._config["admin"].get("api_key")
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.admin = httpx.Client(
            base_url=self.admin_url, headers=headers, verify=tls or False, timeout=60, trust_env=False
        )
        arguments = [*flags, "--port", port, "--admin-port", admin_port] if flags else ["--config", self.config_file]
        kind = _with_file_limit(open_files) if open_files else Server
        self.server = kind.module("coordinator", "serve", *arguments)

    def __enter__(self):
        try:
            eventually(lambda: self.probe("/livez") == 200 or self.server.process.poll() is not None, 120, 0.1)
            assert self.server.process.poll() is None, self.log()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, failure=None, *_):
        if failure:
            print(self.log()[-8000:])
        self.leave_all()
        self.admin.close()
        self.server.stop()
        self._folder.cleanup()

    def reload(self, **changes):
        """Sends SIGHUP with the config that it was started with, and these changes, and waits for the verdict."""
        draft = self.config_file.with_suffix(".new")
        draft.write_text(yaml.safe_dump(_merged(self._config, changes)))
        draft.replace(self.config_file)
        log_start = len(self.log())
        self.server.process.send_signal(signal.SIGHUP)
        eventually(lambda: re.search("reloaded the settings|reload refused", self.log()[log_start:]))

    def sync(self, instance_id):
        """The instance's report, once all that the supervisor knows has reached the front ends and the conductor."""
        reply = self.admin.get(f"/instances/{quote(instance_id)}")
        assert reply.status_code == 200, reply.text
        return reply.json()

    def wait_serving(self, *engines):
        """Until all are in service, their prompts are tokenized and their events are being followed."""

        def serving(engine):
            assert self.state(engine) == "serving", self.log()[-3000:]
            streams = {rank["dp_rank"]: rank["stream"] for rank in self.sync(engine.id)["ranks"]}
            if engine.role == "decode":
                return True
            for rank in engine.publishers:
                assert (stream := streams.get(rank)) and stream["connected"] and stream["state"] != "replaying", streams
            reply = self.admin.post("/explain", json={"model": engine.model, "prompt": "Hello"})
            assert reply.status_code == 200, reply.text
            assert reply.json()["reason"] not in ("no_tokens", "no_conductor"), reply.text
            in_reserve = engine.role == "mixed" and any(other.half for other in engines)
            return in_reserve or engine.id in [candidate["instance"] for candidate in reply.json()["candidates"]]

        eventually(lambda: self.probe("/readyz") == 200, 120)
        for engine in engines:
            eventually(lambda engine=engine: serving(engine), 60)
            if engine.role != "decode":
                engine.wait_subscribed()
        return self

    def probe(self, path):
        try:
            return self.admin.get(path).status_code
        except httpx.TransportError:
            return None

    def open(self, path, body, headers=None, method="POST"):
        self._calls.append(call := Call(self.url, path, body, headers, method=method, tls=self._tls))
        return call

    def leave_all(self):
        while self._calls:
            self._calls.pop().leave()

    def post(self, path, body, headers=None):
        return self.open(path, body, headers).finish()

    def explain(self, body, token_ids=False):
        reply = self.admin.post("/explain", json=body, params={"token_ids": "true"} if token_ids else None)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def hits(self, body):
        """By (instance, rank), the cached tokens that /explain gives, where there are any."""
        candidates = self.explain(body)["candidates"]
        return {(c["instance"], c["dp_rank"]): c["cached_tokens"] for c in candidates if c["cached_tokens"]}

    def wait_hits(self, body, expected):
        def matches():
            found = self.hits(body)
            assert found == expected, f"/explain gives {found}, not {expected}"
            return True

        eventually(matches)

    def in_flight(self, engine):
        """The ledger's count for all of this engine's ranks."""
        return self.metric("rank_in_flight", engine_instance=engine.id)

    def instances(self):
        return self.admin.get("/instances").json()["instances"]

    def report(self, engine):
        """Its entry in GET /instances; empty if it is not listed."""
        return next((instance for instance in self.instances() if instance["id"] == engine.id), {})

    def state(self, engine):
        return self.report(engine).get("state")

    def warnings(self, engine):
        return [line for line in self.log().splitlines() if "WARN" in line and engine.id in line]

    def _scrape(self, prefix):
        lines = [line for line in self.admin.get("/metrics").text.splitlines() if line.startswith(prefix)]
        return [sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples]

    def samples(self, name, **labels):
        name = f"kv_coordinator_{name}"
        return [each for each in self._scrape(name) if each.name == name and labels.items() <= each.labels.items()]

    def metric(self, name, **labels):
        """The sum of the samples of kv_coordinator_NAME that have these labels."""
        return sum(each.value - self._zero.get(repr(each[:2]), 0) for each in self.samples(name, **labels))

    def zero_counters(self):
        """From now on `metric` counts from here."""
        counters = [each for each in self._scrape("kv_coordinator_") if each.name.endswith(("_total", "_count"))]
        self._zero = {repr(each[:2]): each.value for each in counters}

    def log(self):
        return self.server.output()

    def children(self, module=""):
        """The processes that `serve` has started, or those that run this module."""
        found = []
        for child in psutil.Process(self.server.process.pid).children(recursive=True):
            try:
                if module in " ".join(child.cmdline()):
                    found.append(child)
            except psutil.Error:
                continue
        return found
