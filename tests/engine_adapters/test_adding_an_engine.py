"""An engine is added to a copy of the package exactly as docs/extending.md says."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from aiohttp import web

from coordinator.demo.launch import free_ports

ROOT = Path(__file__).parents[2]
REPLIES = {
    "/v1/models": json.dumps({"data": [{"id": "m", "owned_by": "toy"}]}),
    "/info": json.dumps({"release": "2.1", "page": 48}),
    "/metrics": 'toy_running{rank="0"} 3\ntoy_waiting{rank="0"} 2\n',
}
USE_IT = """
import asyncio, json, sys
import msgspec
from coordinator.config.schema import InstanceConfig
from coordinator.config.schema_cli import config_schema
from coordinator.fleet.resolve import resolve
from engine_adapters.discovery.client import EngineClient
from tests.tokenizer.families import byte_renderer

async def main(url):
    client = EngineClient(url, timeout_seconds=60)
    facts = await client.discover()
    instance = resolve(msgspec.convert({"url": url, "engine": "toy"}, InstanceConfig), facts, "m").instance
    chat = {"messages": [{"role": "user", "content": [{"type": "text", "text": part} for part in "ab"]}]}
    print(json.dumps({
        "instance": [facts.engine, instance.version, instance.block_size, instance.profile.can_pin("chat")],
        "load": (await client.read_load(facts.load_route)).ranks[0],
        "prompt": byte_renderer("{{ messages[0].content }}").render("chat", chat, instance.dialect)[0].text,
        "in_schema": '"toy"' in json.dumps(config_schema()["$defs"]["InstanceConfig"]["properties"]["engine"]),
    }))

asyncio.run(main(sys.argv[1]))
"""


async def test_one_file_and_one_line_give_config_discovery_load_and_prompts(tmp_path):
    section = (ROOT / "docs/extending.md").read_text().partition("## Add an engine")[2]
    engines = shutil.copytree(ROOT / "engine_adapters", tmp_path / "engine_adapters") / "engines"
    (engines / "toy.py").write_text(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1])
    registry = engines / "__init__.py"
    registry.write_text(re.sub(r"(?m)^(_FILES = .*)\)$", r'\1, "toy")', registry.read_text()))

    async def answer(request):
        return web.Response(text=REPLIES[request.path]) if request.path in REPLIES else web.Response(status=404)

    runner, port = web.ServerRunner(web.Server(answer)), free_ports()
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        done = await asyncio.to_thread(
            subprocess.run,
            [sys.executable, "-c", USE_IT, f"http://127.0.0.1:{port}"],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdout=subprocess.PIPE,
            check=True,
        )
    finally:
        await runner.cleanup()
    assert json.loads(done.stdout) == {
        "instance": ["toy", "2.1", 48, True],
        "load": [3, 2, None],
        "prompt": "a | b",
        "in_schema": True,
    }
