import json
import shutil
import subprocess
import sys

import pytest

from coordinator.config.schema import ModelConfig
from coordinator.tokenizer.model import ModelTokenizer
from coordinator.tokenizer.prompt import TokenizeError
from engine_adapters.chat import files
from engine_adapters.chat.architecture import is_hybrid
from engine_adapters.chat.dialects import WORKER_DIALECT
from engine_adapters.chat.renderer import ChatRenderer

CHAT = {"messages": [{"role": "user", "content": "Hello"}]}


def test_the_process_imports_neither_torch_nor_transformers(smol_tokenizer):
    script = f"""
import sys
from coordinator.config.schema import ModelConfig
from coordinator.tokenizer.model import ModelTokenizer
tokenizer = ModelTokenizer.load(ModelConfig(tokenizer={str(smol_tokenizer)!r}))
assert tokenizer.encode("chat", {CHAT!r}, {WORKER_DIALECT!r})[0].tokens > 5
print(sorted({{"torch", "transformers"}} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_a_second_start_skips_transformers_until_the_files_change(smol_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = shutil.copytree(smol_tokenizer, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    exports, run_export = [], files._run_export
    monkeypatch.setattr(files, "_run_export", lambda *arguments: exports.append(1) or run_export(*arguments))
    assert ChatRenderer.load(folder).encode_chat(CHAT) == ChatRenderer.load(folder).encode_chat(CHAT)
    assert len(exports) == 1

    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    renderer = ChatRenderer.load(folder)
    assert renderer.decode(renderer.encode_chat(CHAT)) == "Q: Hello"
    assert renderer.eos_token_ids == {2}


def test_a_template_file_with_a_bom_and_crlf_and_default_arguments(smol_tokenizer, smol, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_bytes(b"\xef\xbb\xbf{{ greeting }}\r\n{{ messages[0].content[0].text }}{{ eos_token }}\r\n")
    settings = ModelConfig(
        tokenizer=str(smol_tokenizer),
        chat_template=str(template),
        chat_template_kwargs={"greeting": "Ahoy"},
        chat_template_content_format="openai",
    )
    (prompt,) = ModelTokenizer.load(settings).encode("chat", CHAT, WORKER_DIALECT)
    assert prompt.token_ids() == smol.encode_continuation("Ahoy\nHello<|im_end|>")


def test_what_does_not_load_says_why(smol_tokenizer, tmp_path):
    def cause(**settings):
        with pytest.raises(TokenizeError) as caught:
            ModelTokenizer.load(ModelConfig(**settings))
        return str(caught.value)

    assert "set tokenizer" in cause()
    assert "not a folder" in cause(tokenizer=str(tmp_path / "absent"))
    assert "no tokenizer files" in cause(tokenizer=str(tmp_path))
    assert "absent.jinja cannot be read" in cause(
        tokenizer=str(smol_tokenizer), chat_template=str(tmp_path / "absent.jinja")
    )
    (tmp_path / "bad.jinja").write_text("fine\n{% for %}")
    assert "template, line 2" in cause(tokenizer=str(smol_tokenizer), chat_template=str(tmp_path / "bad.jinja"))
    (tmp_path / "tokenizer.json").write_text("{}")
    (tmp_path / "config.json").write_text("{")
    assert "config.json: not valid JSON" in cause(tokenizer=str(tmp_path))


def test_a_models_own_code_is_not_run_by_default(smol_tokenizer, tmp_path):
    shutil.copy(smol_tokenizer / "tokenizer.json", tmp_path)
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(TokenizeError, match="custom code"):
        ModelTokenizer.load(ModelConfig(tokenizer=str(tmp_path)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "hybrid"),
    [
        ({"model_type": "llama"}, False),
        ({"sliding_window": 4096, "layer_types": ["full_attention"] * 4}, False),
        ({"layer_types": ["sliding_attention", "full_attention"]}, True),
        ({"text_config": {"full_attention_interval": 4}}, True),
        ({"hybrid_override_pattern": "M-M*"}, True),
        ({"architectures": ["DeepseekV4ForCausalLM"]}, True),
        ({"model_type": "deepseek_v32"}, False),
    ],
)
def test_hybrid_models_are_told_by_their_config(config, hybrid):
    assert is_hybrid(config) is hybrid
