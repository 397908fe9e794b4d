"""The timed worker, but it reads the images of `chats.body`, and will not tokenize for a router."""

import base64
from typing import Any
from unittest.mock import patch

from bench.ttft.chats import IMAGE_URL
from engine_adapters.chat.renderer import ChatRenderer
from engine_adapters.npu_worker.api.app import WorkerApp
from engine_adapters.npu_worker.api.exchange import Exchange
from engine_adapters.npu_worker.cli import main

_encode = ChatRenderer.encode


def _encode_with_image(renderer: ChatRenderer, route: Any, body: dict[str, Any]) -> list[list[int]]:
    if route == "chat" and isinstance(parts := body["messages"][0]["content"], list):
        words = base64.b64decode(parts[0]["image_url"]["url"].removeprefix(IMAGE_URL))
        body["messages"][0]["content"] = words.decode().strip()
    return _encode(renderer, route, body)


async def _no_such_route(_: WorkerApp, exchange: Exchange) -> None:
    await exchange.reply_error(404, "Not Found")


if __name__ == "__main__":
    with patch.object(ChatRenderer, "encode", _encode_with_image), patch.object(WorkerApp, "_tokenize", _no_such_route):
        main()
