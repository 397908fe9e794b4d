"""What the prompt formats of DeepSeek-V4 and V3.2 have in common."""

import json
import re
from importlib.resources import files
from typing import Any

from engine_adapters.chat.tools import Json

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"
THINK = "<think>"
END_THINK = "</think>"
DSML = "｜DSML｜"

ESCAPE = "\udc00"
"""Breaks up a marker that is to be spelt out like any other text. Being a lone surrogate, it is in no valid text."""
_MARKER = re.compile(f"(<｜[^｜]{{1,64}}｜>|</?think>|{DSML})")

TEXTS: dict[str, str] = json.loads(files("engine_adapters.chat").joinpath("deepseek_texts.json").read_bytes())

to_json = json.JSONEncoder(ensure_ascii=False).encode


def escape_markers(text: str) -> str:
    if "｜" not in text and "think>" not in text:
        return text
    return _MARKER.sub(lambda marker: f"{marker[0][0]}{ESCAPE}{marker[0][1:]}", text)


def split_escaped(text: str) -> list[tuple[str, bool]]:
    """Stretches of the text, each with whether the markers in it are spelt out."""
    return [(part.replace(ESCAPE, ""), ESCAPE in part) for part in _MARKER.split(text) if part]


def tools_text(tools: list[Json], model: str) -> str:
    schemas = "\n".join(to_json(tool["function"]) for tool in tools)
    return f"\n\n{TEXTS[f'{model}_tools_head']}{schemas}{TEXTS[f'{model}_tools_tail']}"


def calls_text(calls: list[Json], block: str, blank_line_if_empty: bool = True) -> str:
    lines = [f"\n\n<{DSML}{block}>"]
    for call in calls:
        parameters = [_parameter(key, value) for key, value in call["function"]["arguments"].items()]
        lines.append(f'<{DSML}invoke name="{call["function"]["name"]}">')
        lines += parameters or ([""] if blank_line_if_empty else [])
        lines.append(f"</{DSML}invoke>")
    return "\n".join([*lines, f"</{DSML}{block}>"])


def _parameter(key: str, value: Any) -> str:
    is_string, text = ("true", value) if isinstance(value, str) else ("false", to_json(value))
    return f'<{DSML}parameter name="{key}" string="{is_string}">{text}</{DSML}parameter>'
