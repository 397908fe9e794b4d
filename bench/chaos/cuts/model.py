"""Makes SmolLM2 look like a model that reasons and calls tools, and asks it for a given reply.

It was trained for neither. But it repeats a reply that its prompt has shown a few times, markup included.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

Json = dict[str, Any]

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
ROUTES = (CHAT, MESSAGES, RESPONSES)
TOOL = "read_file"
EXAMPLES = 3
MAX_TOKENS = 256

_MARKS = {"Introduction": "<think>", "Conclusion": "</think>"}
"""Reasoning parsers need their marks to be tokens, so two ordinary ones are renamed. It never writes its spare ones."""
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


class Script(NamedTuple):
    """A reply, in its parts."""

    reasoning: str = ""
    text: str = ""
    paths: Sequence[str] = ()
    """One tool call for each."""
    has_grammar: bool = False
    """Whether the request requires its calls or, if it has none, gives a schema for its text."""

    @property
    def calls(self) -> list[tuple[str, Json]]:
        return [(TOOL, {"path": path}) for path in self.paths]

    @property
    def markup(self) -> str:
        calls = [f"<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in self.calls]
        reasoning = f"<think>\n{self.reasoning}\n</think>\n\n" if self.reasoning else ""
        return reasoning + "\n".join(filter(None, (self.text, *calls)))


def write_reasoning_model(smollm2: Path, folder: Path) -> Path:
    """Fills `folder` with the renamed tokenizer, its template, and links to the weights if there are any."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        if (smollm2 / name).exists() and not (folder / name).exists():
            (folder / name).symlink_to((smollm2 / name).resolve())
    tokenizer = json.loads((smollm2 / "tokenizer.json").read_text())
    settings = json.loads((smollm2 / "tokenizer_config.json").read_text())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    for old, new in _MARKS.items():
        vocabulary[new] = vocabulary.pop(old)
        added = settings["added_tokens_decoder"]["0"] | {"content": new, "special": False}
        settings["added_tokens_decoder"][str(vocabulary[new])] = added
        tokenizer["added_tokens"].append(added | {"id": vocabulary[new]})
    merges[:] = [merge for merge in merges if _MARKS.keys().isdisjoint([*merge.split(" "), merge.replace(" ", "")])]
    settings["chat_template"] = Path(__file__).with_name("reasoning.jinja").read_text()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def request_for(route: str, model: str, script: Script) -> Json:
    """With a seed where the API has one. It lacks only `stream`."""
    question = {"role": "user", "content": "Go on."}
    turns = [question, {"role": "assistant", "content": script.markup}] * EXAMPLES + [question]
    body: Json = {"model": model, "temperature": 0} | _reply_form(route, script)
    if route == RESPONSES:
        return body | {"input": turns, "max_output_tokens": MAX_TOKENS}
    return body | {"messages": turns, "max_tokens": MAX_TOKENS} | ({"seed": 7} if route == CHAT else {})


def _reply_form(route: str, script: Script) -> Json:
    """The fields that offer the tool, or give the schema."""
    if script.has_grammar and not script.paths:
        named = {"name": "file", "schema": _SCHEMA}
        formats: dict[str, Json] = {
            CHAT: {"response_format": {"type": "json_schema", "json_schema": named}},
            MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": _SCHEMA}}},
            RESPONSES: {"text": {"format": {"type": "json_schema", **named}}},
        }
        return formats[route]
    function = {"name": TOOL, "parameters": _SCHEMA}
    tool, required = {
        CHAT: ({"type": "function", "function": function}, "required"),
        MESSAGES: ({"name": TOOL, "input_schema": _SCHEMA}, {"type": "any"}),
        RESPONSES: ({"type": "function", **function}, "required"),
    }[route]
    return {"tools": [tool]} | ({"tool_choice": required} if script.has_grammar else {})
