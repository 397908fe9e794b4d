"""gpt-oss's prompt format, Harmony.

OpenAI's library writes the system message and the tools. It gives only ids, and for a whole conversation at a time, so
the turns are framed here as text, of which a follow-up request tokenizes only what is new.
"""

import base64
import json
import os
import re
import tempfile
import threading
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from engine_adapters.chat.deepseek_markup import ESCAPE
from engine_adapters.chat.errors import RenderError
from engine_adapters.chat.harmony_turns import INSTRUCTIONS, HarmonyChat, Turn
from engine_adapters.extras import install_advice

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_CHARS = [chr(byte if byte in _PRINTABLE else 256 + _UNPRINTABLE.index(byte)) for byte in range(256)]
"""How a byte-level vocabulary spells each byte."""

_VOCABULARY_FOLDER = "TIKTOKEN_ENCODINGS_BASE"
_ORDINARY_TOKENS = 199_998
_LONGEST_CACHED_TOOLS_CHARS = 1 << 18
_MARKER = re.compile(r"(<\|\w{1,32}\|>)")
_BETWEEN_TEXTS = ESCAPE * 2
_loading = threading.Lock()


class Harmony:
    """Writes a chat in gpt-oss's format. Without the `harmony` extra, `problem` says so and every chat is refused."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.problem: str | None = None
        self._cached_opening = lru_cache(maxsize=64)(self._opening)
        try:
            import openai_harmony

            self._library: Any = openai_harmony
            self._encoding = _load_encoding(openai_harmony, tokenizer)
        except ImportError:
            self.problem = f"gpt-oss prompts need OpenAI's Harmony library; {install_advice('harmony')}"
        except (OSError, RuntimeError, AttributeError, ValueError) as error:
            self.problem = f"the Harmony library does not take this tokenizer's vocabulary for gpt-oss's: {error}"

    def text(self, chat: HarmonyChat) -> str:
        if self.problem:
            raise RenderError(self.problem)
        tools = json.dumps(
            [(one["name"], one.get("description") or "", one.get("parameters")) for one in chat.functions]
        )
        opening = self._cached_opening if len(tools) <= _LONGEST_CACHED_TOOLS_CHARS else self._opening
        system, tools_text = opening(chat.effort, date.today().isoformat(), tools)
        turns = [Turn("system", [system])]
        if chat.has_developer:
            sections = [] if chat.instructions is None else [INSTRUCTIONS + chat.instructions]
            turns.append(Turn("developer", ["\n\n".join(filter(None, [*sections, tools_text]))]))
        return "".join([*map(_written, turns + chat.turns), "<|start|>assistant"])

    def _opening(self, effort: str | None, today: str, tools: str) -> tuple[str, str]:
        """The text of the system message, and that of the tools."""
        library, encoding = self._library, self._encoding
        system = library.SystemContent.new().with_conversation_start_date(today)
        if effort in ("low", "medium", "high"):
            system = system.with_reasoning_effort(library.ReasoningEffort[effort.upper()])
        developer = library.DeveloperContent.new()
        if functions := [library.ToolDescription.new(*tool) for tool in json.loads(tools)]:
            developer = developer.with_function_tools(functions)
        contents = {library.Role.SYSTEM: system, library.Role.DEVELOPER: developer}
        messages = [library.Message.from_role_and_content(*pair) for pair in contents.items()]
        try:
            text = encoding.decode(encoding.render_conversation(library.Conversation.from_messages(messages)))
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A panic in its Rust code is no Exception.
            raise RenderError(f"the Harmony library refused the tools ({type(error).__name__})") from None
        first, _, second = text.removesuffix("<|end|>").partition("<|end|><|start|>developer<|message|>")
        return first.removeprefix("<|start|>system<|message|>"), second


def split_escaped(text: str) -> list[tuple[str, bool]]:
    """Stretches of the text, each with whether the markers in it are spelt out."""
    stretches = [stretch for part in _MARKER.split(text) for stretch in part.split(_BETWEEN_TEXTS)]
    return [(stretch.replace(ESCAPE, ""), ESCAPE in stretch) for stretch in stretches if stretch]


def _written(turn: Turn) -> str:
    recipient = f" to={_escaped(turn.recipient)}" if turn.recipient else ""
    channel = f"<|channel|>{turn.channel}" if turn.channel else ""
    end = "<|call|>" if turn.recipient and turn.author == "assistant" else "<|end|>"
    content = _BETWEEN_TEXTS.join(map(_escaped, turn.texts))
    return f"<|start|>{_escaped(turn.author)}{recipient}{channel}<|message|>{content}{end}"


def _escaped(text: str) -> str:
    """A marker that a client typed stays ordinary text."""
    return text.replace("<|", f"<{ESCAPE}|")


def _load_encoding(library: Any, tokenizer: Tokenizer) -> Any:
    """The library would download its vocabulary. It is given the model's own instead, and checks that file's hash."""
    to_byte = {ord(char): byte for byte, char in enumerate(BYTE_CHARS)}
    words = (tokenizer.id_to_token(rank).translate(to_byte).encode("latin-1") for rank in range(_ORDINARY_TOKENS))
    with _loading, tempfile.TemporaryDirectory() as folder:
        lines = (b"%s %d\n" % (base64.b64encode(word), rank) for rank, word in enumerate(words))
        Path(folder, "o200k_base.tiktoken").write_bytes(b"".join(lines))
        os.environ.setdefault(_VOCABULARY_FOLDER, folder)
        try:
            return library.load_harmony_encoding(library.HarmonyEncodingName.HARMONY_GPT_OSS)
        finally:
            if os.environ[_VOCABULARY_FOLDER] == folder:
                del os.environ[_VOCABULARY_FOLDER]
