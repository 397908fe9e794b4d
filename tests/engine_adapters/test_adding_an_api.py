"""An API is added to a copy of the package exactly as docs/extending.md says."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
USE_IT = """
import json
import msgspec
from coordinator.config.schema import ModelConfig
from coordinator.core.placement import PlacementRequest
from coordinator.proxy.errors import ApiError
from coordinator.routing import paths
from coordinator.routing.body import JsonBody
from coordinator.routing.catalog import Catalog
from coordinator.routing.request import read_request
from engine_adapters.chat.routes import text_prompts

body = {"question": "Why?", "limit": 64}
request = read_request(paths.GENERATION["/v1/ask"], JsonBody.of(body), Catalog([ModelConfig(name="m")]))
sent = msgspec.msgpack.decode(msgspec.msgpack.encode(request.for_scheduler()), type=PlacementRequest)
print(json.dumps([
    paths.evident_route(body),
    text_prompts(request.route, body),
    sent.max_output_tokens,
    request.api.cached_tokens(b'{"reused": 32}'),
    ApiError(429, "queue_full", "full").document("/v1/ask"),
]))
"""


def test_one_file_and_one_entry_give_the_path_the_prompt_the_counts_and_the_errors(tmp_path):
    section = (ROOT / "docs/extending.md").read_text().partition("## Add an API")[2]
    apis = shutil.copytree(ROOT / "engine_adapters", tmp_path / "engine_adapters") / "apis"
    (apis / "ask.py").write_text(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1])
    registry = apis / "__init__.py"
    listed = "from engine_adapters.apis.ask import Ask\n_GENERATING = (Ask(), "
    registry.write_text(registry.read_text().replace("_GENERATING = (", listed))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "-c", USE_IT], cwd=tmp_path, env=environment, stdout=subprocess.PIPE, check=True
    )
    assert json.loads(done.stdout) == ["ask", ["Why?"], 64, 32, {"problem": "queue_full", "detail": "full"}]
