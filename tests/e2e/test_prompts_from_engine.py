"""With no tokenizer here, the engine is asked for the prompt that a request will really have."""

import json
import shutil

from tests.support.client import CHAT, MESSAGES, RESPONSES, prose, request_body
from tests.support.serving import model_of

TEMPLATE = (
    "{{ raise_exception('order') if messages[1:] | selectattr('role', 'eq', 'system') | list }}"
    "Effort: {{ reasoning_effort }}\n{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
)


def test_effort_and_late_system_messages_count_on_every_route(serve, vllm, smol_tokenizer, tmp_path, model):
    folder = shutil.copytree(smol_tokenizer, tmp_path / "tokenizer")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))
    (tmp_path / "empty").mkdir()
    engine = vllm(folder, version="0.32.0")
    coordinator = serve(engine, models=[model_of(engine, tokenizer=str(tmp_path / "empty"))])
    late = request_body(MESSAGES, model, prose(20), output_config={"effort": "low"})
    late["messages"].append({"role": "system", "content": "Mind the tide."})
    for route, path, body in [
        ("chat", CHAT, request_body(CHAT, model, prose(20), reasoning_effort="high")),
        ("responses", RESPONSES, request_body(RESPONSES, model, prose(20), reasoning={"effort": "low"})),
        ("messages", MESSAGES, late),
    ]:
        ids = engine.prompt_ids(route, body)
        engine.warm(0, ids)
        coordinator.wait_hits({"model": model, "prompt": ids}, {(engine.id, 0): (len(ids) - 1) // 16 * 16})
        assert coordinator.post(path, body).predicted == (len(ids) - 1) // 16 * 16 > 0, route
