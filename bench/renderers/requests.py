"""Seeded random requests with the tools and content blocks that Claude Code, Codex and the official SDKs send."""

import json
import random
from typing import Any

Json = dict[str, Any]

_TEXTS = (
    "Run the tests.",
    "High tide is at 06:40.",
    " padded \n",
    "def f(x):\n\treturn x  # 潮汐 🌊",
    'a "quote" <b> & c',
    "It ends with <|end|> or <|im_end|>.",
    "two\n\nparagraphs",
    "word",
)
_BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=1f;"
_PACKED_REASONING = "sglang-reasoning-v1.eJzzyc_PVsgsUSgt0AMAF2sDxg=="
_NAMES = ("read_file", "bash", "search")
_SCHEMAS: tuple[Json, ...] = (
    {"type": "object", "properties": {"path": {"type": "string", "description": "Où"}}, "required": ["path"]},
    {"properties": {"n": {"description": "How many", "type": "integer", "default": 3}}, "type": "object"},
    {"type": "object", "properties": {"mode": {"type": "string", "enum": ["r", "w"]}}, "additionalProperties": False},
    {"type": "object", "properties": {"globs": {"type": "array", "items": {"type": "string"}}}},
    {"type": "object", "properties": {}},
)
_ARGUMENTS: tuple[Json, ...] = ({"path": "é.py"}, {"n": 2, "globs": ["*.c"], "all": True}, {})
_CACHED = {"cache_control": {"type": "ephemeral"}}


def requests(count: int, seed: int = 0) -> list[tuple[str, Json]]:
    """Routes and bodies. A longer list begins with the shorter one."""
    routes = [("chat", _Writer.chat), ("messages", _Writer.messages), ("responses", _Writer.responses)]
    return [(routes[n % 3][0], routes[n % 3][1](_Writer(f"{seed} {n}"))) for n in range(count)]


class _Writer:
    def __init__(self, seed: str) -> None:
        # Only `random()` is promised to give the same numbers in every Python release.
        self._random = random.Random(seed).random
        self._calls = 0

    def chance(self, share: float) -> bool:
        return self._random() < share

    def pick(self, *options: Any) -> Any:
        return options[int(self._random() * len(options))]

    def maybe(self, share: float, **fields: Any) -> Json:
        return fields if self.chance(share) else {}

    def few(self, least: int, most: int) -> range:
        return range(self.pick(*range(least, most + 1)))

    def text(self) -> str:
        return "" if self.chance(0.03) else str(self.pick(*_TEXTS))

    def parts(self, kind: str = "text", cached: float = 0.0) -> list[Json]:
        return [{"type": kind, "text": self.text()} | self.maybe(cached, **_CACHED) for _ in self.few(1, 2)]

    def content(self, kind: str = "text", cached: float = 0.0) -> Any:
        return self.text() if self.chance(0.5) else self.parts(kind, cached)

    def call_id(self) -> str:
        self._calls += 1
        return f"call{self._calls:05}"

    def names(self) -> tuple[str, ...]:
        return _NAMES[: self.pick(0, 1, 2, 3, 3)]

    def function(self, name: str, schema_key: str = "parameters") -> Json:
        function = {"name": name} | self.maybe(0.85, description=self.pick(*_TEXTS))
        function |= {schema_key: self.pick(*_SCHEMAS)} | self.maybe(0.3, strict=self.chance(0.5))
        function |= self.maybe(0.2, defer_loading=self.chance(0.8))
        return dict(reversed(function.items())) if self.chance(0.25) else function

    def arguments(self) -> str:
        return json.dumps(self.pick(*_ARGUMENTS), ensure_ascii=False) if self.chance(0.97) else self.pick("", "{bad")

    def template_arguments(self) -> Json:
        return self.maybe(0.1, chat_template_kwargs={"enable_thinking": self.chance(0.5)})

    def chat(self) -> Json:
        names = self.names()
        messages: list[Json] = []
        if self.chance(0.6):
            content = f"{_BILLING}\nBe brief." if self.chance(0.1) else self.content(cached=0.2)
            messages.append({"role": self.pick("system", "system", "developer"), "content": content})
        messages.append({"role": "user", "content": self.content(cached=0.2)} | self.maybe(0.05, name="ada"))
        for _ in self.few(0, 2):
            reply: Json = {"role": "assistant", "content": self.content()}
            reply |= self.maybe(0.4, **{self.pick("reasoning", "reasoning_content"): self.text()})
            messages.append(reply)
            if names and self.chance(0.7):
                ids = [self.call_id() for _ in self.few(1, 2)]
                reply |= self.maybe(0.5, content=None)
                reply["tool_calls"] = [
                    {"id": id_, "type": "function", "function": {"name": names[0], "arguments": self.arguments()}}
                    for id_ in ids
                ]
                for id_ in reversed(ids) if self.chance(0.2) else ids:
                    result = [{"type": "tool_reference", "name": names[-1]}] if self.chance(0.1) else self.content()
                    messages.append({"role": "tool", "tool_call_id": id_, "content": result})
            else:
                messages.append({"role": "user", "content": self.content()})
            if self.chance(0.1):
                messages.append({"role": self.pick("system", "developer"), "content": self.content()})
        body: Json = {"messages": messages} | self.template_arguments()
        if self.chance(0.1):
            messages.append({"role": "assistant", "content": self.text()} | self.maybe(0.3, reasoning_content="Hm."))
            body |= self.maybe(0.6, continue_final_message=True, add_generation_prompt=False)
        if names:
            wrapper = {"type": "function"}
            body["tools"] = [
                wrapper | {"function": self.function(name)} | self.maybe(0.1, defer_loading=True) for name in names
            ]
            named = wrapper | {"function": {"name": names[0]}}
            body |= self.maybe(0.3, tool_choice=self.pick("auto", "none", "required", named))
        else:
            body |= self.maybe(0.2, tools=[])
        return body | self.maybe(0.3, reasoning_effort=self.pick("none", "low", "medium", "high"))

    def messages(self) -> Json:
        names = self.names()
        messages: list[Json] = [{"role": "user", "content": self.content(cached=0.3)}]
        for _ in self.few(0, 2):
            blocks: list[Json] = [
                {"type": "thinking", "thinking": self.text(), "signature": "s"} for _ in range(self.pick(0, 0, 1, 1, 2))
            ]
            blocks += [{"type": "redacted_thinking", "data": "x"}] * self.chance(0.04)
            ids = [self.call_id() for _ in self.few(1, 2)] if names and self.chance(0.75) else []
            blocks += self.parts() if not ids or self.chance(0.5) else []
            blocks += [
                {"type": "tool_use", "id": id_, "name": names[0], "input": self.pick(*_ARGUMENTS)} for id_ in ids
            ]
            answer = [self._tool_result(id_, names) for id_ in ids]
            if not ids or self.chance(0.3):
                answer = [*answer, *self.parts(cached=0.3)] if self.chance(0.8) else [*self.parts(), *answer]
            answer += [self._search_result()] if self.chance(0.03) else []
            messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": answer}]
            if self.chance(0.2):
                messages.append(self._late_system(names))
        if self.chance(0.05):
            messages.append({"role": "assistant", "content": self.content()})
        body: Json = {"messages": messages, "max_tokens": 2048} | self.template_arguments()
        if self.chance(0.7):
            billing = [{"type": "text", "text": _BILLING}] * self.chance(0.5)
            body["system"] = self.text() if self.chance(0.3) else billing + self.parts(cached=0.5)
        if names:
            body["tools"] = [
                self.function(name, "input_schema") | self.maybe(0.1, type="custom") | self.maybe(0.2, **_CACHED)
                for name in names
            ]
            body["tools"] += [{"type": "web_search_20250305", "name": "web_search"}] * self.chance(0.05)
            choices = ({"type": "auto"}, {"type": "any"}, {"type": "none"}, {"type": "tool", "name": names[0]})
            body |= self.maybe(0.3, tool_choice=self.pick(*choices))
        switches = ({"type": "enabled", "budget_tokens": 1024}, {"type": "adaptive"}, {"type": "disabled"})
        body |= self.maybe(0.3, thinking=self.pick(*switches, *switches, {"type": "between_tools"}))
        return body | self.maybe(0.2, output_config={"effort": self.pick("low", "medium", "high", "xhigh")})

    def _tool_result(self, call_id: str, names: tuple[str, ...]) -> Json:
        reference = {"type": "tool_reference", "tool_name": names[-1]}
        with_references = ([reference], [reference, *self.parts()], [*self.parts(), reference, reference])
        content = self.pick(*with_references, [self._search_result()], []) if self.chance(0.4) else self.content()
        result = {"type": "tool_result", "tool_use_id": call_id} | self.maybe(0.95, content=content)
        return result | self.maybe(0.1, is_error=True)

    def _search_result(self) -> Json:
        return {"type": "search_result", "source": "tides.txt", "title": self.text(), "content": self.parts()}

    def _late_system(self, names: tuple[str, ...]) -> Json:
        if not names or self.chance(0.7):
            return {"role": "system", "content": self.content()} | self.maybe(0.1, clear_at="next_user_message")
        reference = {"type": "tool_reference", "name": names[-1]}
        definition = {"type": "tool_definition", "definition": self.function("added", "input_schema")}
        kind, tool = self.pick(("tool_addition", reference), ("tool_addition", definition), ("tool_removal", reference))
        return {"role": "system", "content": [{"type": kind, "tool": tool}, *self.parts()[: self.pick(0, 1)]]}

    def responses(self) -> Json:
        tools = [{"type": "function"} | self.function(name) for name in self.names()]
        extras = (self._custom("patch"), self._namespace("mcp"), self._tool_search(), {"type": "web_search"})
        tools += [tool for tool in extras if self.chance(0.2)]
        items = [self._item(self.pick("developer", "system")) for _ in range(self.pick(0, 0, 1, 2))]
        items.append(self._item("user"))
        for _ in self.few(0, 2):
            if self.chance(0.5):
                reasoning = {"type": "reasoning", "summary": self.parts("summary_text")[: self.pick(0, 2)]}
                reasoning |= self.maybe(0.6, content=self.parts("reasoning_text"))
                state = self.pick(None, None, None, _PACKED_REASONING)
                items.append(reasoning | self.maybe(0.5, id="rs_1", encrypted_content=state))
            calls = [self._call(self.pick(*tools)) for _ in self.few(1, 2)] if tools and self.chance(0.7) else []
            for _ in self.few(0 if calls else 1, self.pick(1, 1, 2)):
                phase = self.maybe(0.25, phase=self.pick("commentary", "final_answer"))
                items.append(self._item("assistant", "output_text") | phase)
            items += [call for call, _ in calls] + [output for _, output in calls] or [self._item("user")]
            if self.chance(0.1):
                items.append(self._item("developer"))
        if self.chance(0.05):
            added = [{"type": "function"} | self.function(self.pick("bash", "extra")), self._namespace("mcp")]
            items.insert(0, {"type": "additional_tools", "role": "developer", "tools": added})
        if self.chance(0.05):
            unfinished = {"type": "message", "role": "assistant", "status": "incomplete"}
            items.append(unfinished | {"content": self.parts("output_text")})
        body: Json = {"input": self.text() if self.chance(0.05) else items} | self.template_arguments()
        body |= self.maybe(0.6, instructions=self.text())
        if tools:
            named = [{"type": "function", "name": tool["name"]} for tool in tools if tool["type"] == "function"]
            body |= {"tools": tools} | self.maybe(0.3, tool_choice=self.pick("auto", "auto", "none", *named[:1]))
        efforts = [{"effort": effort} for effort in ("none", "low", "medium", "high")]
        return body | self.maybe(0.4, reasoning=self.pick(*efforts, {"summary": "auto"}))

    def _item(self, role: str, kind: str = "input_text") -> Json:
        content = self.content(kind)
        return self.maybe(0.7 if isinstance(content, str) else 1, type="message") | {"role": role, "content": content}

    def _custom(self, name: str) -> Json:
        formats = ({"type": "text"}, {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'})
        tool = {"type": "custom", "name": name} | self.maybe(0.8, description=self.pick(*_TEXTS))
        return tool | self.maybe(0.5, format=self.pick(*formats)) | self.maybe(0.1, defer_loading=True)

    def _namespace(self, name: str) -> Json:
        members = [{"type": "function"} | self.function(self.pick("list", "get") + str(n)) for n in self.few(1, 2)]
        members += [self._custom("edit")] * self.chance(0.2)
        return {"type": "namespace", "name": name, "description": self.text(), "tools": members}

    def _tool_search(self) -> Json:
        described = self.maybe(0.6, description="Find tools.", parameters=_SCHEMAS[0])
        return {"type": "tool_search", "execution": self.pick("client", "client", "server")} | described

    def _call(self, tool: Json) -> tuple[Json, Json]:
        """An item that calls the tool, and the item that answers it."""
        ids, namespace = {"call_id": self.call_id()}, {}
        if tool["type"] == "tool_search":
            found = ({"type": "function"} | self.function(self.pick("bash", "found")), self._namespace("mcp"))
            ids |= {"execution": "client", "status": "completed"}
            loaded = [one for one in (*found, self._custom("note")) if self.chance(0.5)]
            call = {"type": "tool_search_call", "arguments": {"query": "é"}} | ids
            return call, {"type": "tool_search_output", "tools": loaded} | ids
        if tool["type"] == "namespace":
            tool, namespace = self.pick(*tool["tools"]), {"namespace": tool["name"]}
        kind, payload = "function_call", {"arguments": self.arguments()}
        if tool["type"] == "custom":
            kind, payload = "custom_tool_call", {"input": self.text()}
        call = {"type": kind, "name": tool.get("name", "bash")} | namespace | payload | ids
        return call, {"type": f"{kind}_output", "output": self.content("input_text")} | ids
