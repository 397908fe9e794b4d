"""Jinja templates render as transformers renders them, inside a sandbox."""

import json

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from engine_adapters.chat.dialects import dialect_name
from engine_adapters.chat.errors import RenderError
from tests.tokenizer.families import TEMPLATE, byte_renderer

MESSAGES = [{"role": "user", "content": " <b>潮</b> "}, {"role": "assistant", "content": "High tide is "}]
TEMPLATES = [
    TEMPLATE,
    "{{ bos_token }}{% for m in messages %}\n  {% if loop.first %}\n>{% endif %}\n"
    "[{{ m['content'] | trim }}]\n{% endfor %}\n",
    "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}|{{ m.absent is defined }}{% endfor %}",
    "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + loop.index %}"
    "{% if m.role == 'user' %}{% continue %}{% endif %}{{ ns.n }}{{ '{}!'.format(m.content.lstrip()) }}{% endfor %}",
    "{{ messages[0] | tojson }}{{ messages[0] | tojson(indent=1, sort_keys=True) }}{{ tools }}{{ documents }}"
    "{% for key, value in messages[-1].items() %}{{ key }}={{ value }};{% endfor %}"
    "{{ strftime_now('%%') }}{# content #}",
    "{% for m in messages %}{{ '<' + m.role + '>' + (m.role + '! ') | trim + '\\n' }}{{ m.role + ':' + m.content }}"
    "{{ loop.index0 + loop.length + 1 }}{{ [loop.last] + ['a'] }}{% endfor %}",
    "{% for m in messages %}{{ '<' + m.role | safe + '>' }}{{ m.content }}{% endfor %}",
    "{{ '<' + (messages | map(attribute='role') | map('e') | first) }}{{ messages[-1].content }}",
    "{% macro show(m, mark='!') %}{{ m.get('role') }}{{ m.get('absent', mark) }}{{ m['absent'] }}{% endmacro %}"
    "{% set ns = namespace(last=none, show=show) %}{% for m in messages %}{{ show(m) }}{{ ns.show(m, mark='?') }}"
    "{{ ns.last }}{{ ns.absent }}{% set ns.last = m.role.split(sep='s') %}{{ m.content.strip() }}{% endfor %}",
    "{% set m = {'items': 1, 'role': 2} %}{{ m['items'] }}{{ m.items() | list }}{{ m.role }}{{ nobody is defined }}"
    "{% for m in ['text', [0], none] %}{{ m.role is defined }}{{ m['role'] is defined }}{% endfor %}"
    "{{ messages[-1].content }}",
]


def text(template, body, engine="vllm"):
    return byte_renderer(template).render("chat", body, dialect_name(engine, None))[0].text


@pytest.mark.parametrize("continuing", [False, True])
@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_the_same_text_as_transformers(template, continuing):
    options = {"add_generation_prompt": not continuing, "continue_final_message": continuing}
    (expected,), _ = render_jinja_template([MESSAGES], chat_template=template, bos_token="<s>", **options)
    assert text(template, {"messages": MESSAGES, **options}) == expected


@pytest.mark.parametrize(
    "expression",
    [
        "messages.append(1)",
        "messages[0].update(role='x')",
        "messages[0].__class__.__name__",
        "messages[0].role.__class__.__name__",
        "'{0.__class__.__name__}'.format(messages[0].role)",
        "raise_exception.__globals__.keys()",
        "namespace(_private=1)",
        "namespace(a=1).__class__.__name__",
        "m.pop('role')",
        "m['clear']()",
        "namespace(f='{0.__class__.__name__}'.format).f(m.role)",
        "loop._iterable.pop()",
    ],
)
def test_the_sandbox_refuses(expression):
    with pytest.raises(RenderError, match="SecurityError"):
        text(f"{{% for m in messages %}}{{{{ {expression} }}}}{{% endfor %}}", {"messages": MESSAGES})


@pytest.mark.parametrize("term", ["absent", "none", "1", "messages"])
def test_only_a_string_can_be_added_to_a_string(term):
    with pytest.raises(RenderError, match="refused"):
        text(f"{{{{ 'a' + {term} + 'b' }}}}", {"messages": MESSAGES})


def test_a_requests_own_template_is_not_run():
    with pytest.raises(RenderError, match="not run"):
        text(TEMPLATE, {"messages": MESSAGES, "chat_template": "{{ 1 }}"})


@pytest.mark.parametrize(
    ("loops", "vllm", "sglang"),
    [
        ("", False, False),
        ("{% for m in messages %}{% for p in m['content'] %}{% endfor %}{% endfor %}", True, True),
        (
            "{% set rest = messages[1:] %}{% for t in rest %}{% for p in t.content | list %}{% endfor %}{% endfor %}",
            True,
            False,
        ),
        (
            "{% macro show(c) %}{% for p in c %}{% endfor %}{% endmacro %}"
            "{% for t in messages %}{{ show(t.content) }}{% endfor %}",
            True,
            False,
        ),
        (
            "{% for t in messages %}{% set content = t.content %}{% for p in content %}{% endfor %}{% endfor %}",
            True,
            False,
        ),
        ("{# image #}", False, True),
    ],
)
def test_which_templates_get_lists_of_parts(loops, vllm, sglang):
    body = {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]}
    template = loops + "{{ messages[0].content is not string }}"
    assert (text(template, body), text(template, body, "sglang")) == (str(vllm), str(sglang))


def test_a_model_with_no_template_still_takes_plain_prompts():
    renderer = byte_renderer(None)
    assert len(renderer.encode("completions", {"prompt": "tide"})[0]) == 4
    with pytest.raises(RenderError, match="no chat template"):
        renderer.encode_chat({"messages": MESSAGES})


@pytest.mark.parametrize(
    "value", ["-0", "-0.0", "1e999", "1E2", "0.1", "NaN", str(2**70), '"\\ud83d"', '"\ud83d"', '{"b":1,"a":2,"b":3}']
)
def test_a_calls_arguments_are_read_as_the_standard_library_reads_them(value):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": f'{{"x": {value}}}'}}
    body = {"messages": [{"role": "assistant", "content": "", "tool_calls": [call]}]}
    shown = text("{{ messages[0].tool_calls[0].function.arguments.x | tojson }}", body)
    assert shown == json.dumps(json.loads(value), ensure_ascii=False)
