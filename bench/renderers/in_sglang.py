"""Run by SGLang's own Python: answers each job in a file with the ids that SGLang's serving classes make of it."""

import asyncio
import importlib
import json
import logging
import sys
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock


def _load(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"sglang.srt.{module}"), name)


class _Generating(BaseException):
    """Carries a prompt out past the routes' own error handling."""


def _generate(request: Any, *_: Any, **__: Any) -> None:
    raise _Generating(request.input_ids)


class Server:
    """SGLang's routes up to the point where the scheduler would be called, with the parsers that it would suggest."""

    def __init__(self, folder: str, gpt_oss: bool) -> None:
        transformers = importlib.import_module("transformers")
        config = transformers.AutoConfig.from_pretrained(folder)
        config.model_type = "gpt_oss" if gpt_oss else config.model_type
        model = MagicMock(hf_config=config, is_multimodal=False, context_len=1 << 17, get_default_sampling_params=dict)
        manager = MagicMock(model_config=model, processor=None, generate_request=_generate, num_reserved_tokens=0)
        manager.configure_mock(model_path=folder, served_model_name="m", max_req_len=1 << 17)
        manager.request_logger.log_requests = False
        manager.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        templates = _load("parser.template_manager", "TemplateManager")()
        templates.load_chat_template(manager, None, "m")
        manager.config_value = {"reasoning_parser": templates.suggested_reasoning_parser or "qwen3"}.get
        self._chat = _load("entrypoints.openai.serving_chat", "OpenAIServingChat")(manager, templates)
        self._responses = _load("entrypoints.openai.serving_responses", "OpenAIServingResponses")(manager, templates)
        self._messages = _load("entrypoints.anthropic.serving", "AnthropicServing")(self._chat)
        self._tokenize = _load("entrypoints.openai.serving_tokenize", "OpenAIServingTokenize")(manager, templates)

    async def ids(self, route: str, body: dict[str, Any]) -> Any:
        protocol, raw = "entrypoints.openai.protocol", MagicMock(headers={})
        try:
            if route == "tokenize":
                return self._tokenize._tokenize_chat_request(_load(protocol, "TokenizeRequest")(**body))
            if route == "responses":
                reply = await self._responses.create_responses(_load(protocol, "ResponsesRequest")(**body), raw)
            elif route == "messages":
                request = _load("entrypoints.anthropic.protocol", "AnthropicMessagesRequest")(**body)
                reply = await self._messages.handle_messages(request, raw)
            else:
                reply = await self._chat.handle_request(_load(protocol, "ChatCompletionRequest")(**body), raw)
        except _Generating as generating:
            return generating.args[0]
        raise ValueError(reply.body)


async def main(jobs: Path, answers: Path) -> None:
    logging.disable(logging.ERROR)
    results: dict[str, list[Any]] = {}
    with _load("runtime_context", "get_context")().override_server_args():
        for name, model in json.loads(jobs.read_bytes()).items():
            server, results[name] = Server(model["folder"], model["gpt_oss"]), []
            for route, body in model["requests"]:
                try:
                    results[name].append(list(await server.ids(route, body | {"model": "m"})))
                except Exception as error:
                    results[name].append(repr(error)[:200])
    answers.write_text(json.dumps(results))


if __name__ == "__main__":
    asyncio.run(main(*map(Path, sys.argv[1:])))
