"""Run by vLLM's own Python: answers each job in a file with the ids that vLLM's serving classes make of it."""

import asyncio
import importlib
import inspect
import json
import logging
import sys
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import AsyncMock, MagicMock


def _load(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"vllm.{module}"), name)


def _build(module: str, name: str, **offered: Any) -> Any:
    """Constructors differ by release, so each is given what it asks for."""
    made = _load(module, name)
    return made(**{key: value for key, value in offered.items() if key in inspect.signature(made).parameters})


class Server:
    """vLLM's routes up to the point where the engine would be called."""

    def __init__(self, folder: str, gpt_oss: bool) -> None:
        model = _load("config", "ModelConfig")(model=folder, dtype="float32")
        renderer = _load("renderers.registry", "renderer_from_config")(
            _load("config", "VllmConfig")(model_config=model)
        )
        if gpt_oss:
            model.hf_config.model_type = "gpt_oss"
        settings: dict[str, Any] = {
            "model_config": model,
            "renderer": renderer,
            "engine_client": MagicMock(model_config=model, renderer=renderer),
            "models": MagicMock(model_config=model, renderer=renderer, lora_requests={}),
            "response_role": "assistant",
            "request_logger": None,
            "chat_template": None,
            "chat_template_content_format": "auto",
            "enable_auto_tools": True,
            "tool_parser": "openai" if gpt_oss else "hermes",
        }
        self._online = settings["online_renderer"] = _build("renderers.online_renderer", "OnlineRenderer", **settings)
        self._settings = settings
        self._tokenize = _build("entrypoints.serve.tokenize.serving", "ServingTokenization", **settings)

    @cached_property
    def _messages(self) -> Any:
        """Built when first used, since some releases fail here on some templates."""
        return _build("entrypoints.anthropic.serving", "AnthropicServingMessages", **self._settings)

    async def ids(self, route: str, body: dict[str, Any]) -> Any:
        if route == "tokenize":
            request = _load("entrypoints.serve.tokenize.protocol", "TokenizeChatRequest")(**body)
            return (await self._tokenize.create_tokenize(request, None)).tokens
        if route == "responses":
            request = _load("entrypoints.openai.responses.protocol", "ResponsesRequest")(**body)
            return (await self._online.render_responses(request)).engine_input["prompt_token_ids"]
        if route == "messages":
            self._messages.create_chat_completion = converted = AsyncMock()
            await self._messages.create_messages(
                _load("entrypoints.anthropic.protocol", "AnthropicMessagesRequest")(**body)
            )
            request = converted.call_args.args[0]
        else:
            request = _load("entrypoints.openai.chat_completion.protocol", "ChatCompletionRequest")(**body)
        _, (prompt,) = await self._online.render_chat(request)
        return prompt["prompt_token_ids"]


async def main(jobs: Path, answers: Path) -> None:
    logging.disable(logging.ERROR)
    # No model is run, so the kernels that a release asks of this machine do not matter.
    _load("platforms", "current_platform").check_and_update_config = lambda config: None
    results: dict[str, list[Any]] = {}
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
