"""What a model's own files say about its prompt format and its cache."""

import ast
import contextlib
from pathlib import Path
from typing import Any, Literal

NativeFormat = Literal["deepseek_v4", "deepseek_v32"]

ENCODER_FILE = "encoding/encoding_dsv4.py"
_MAX_ENCODER_BYTES = 1 << 20

_LAYER_LISTS = ("layer_types", "layers_block_type", "hybrid_layer_pattern", "attn_type_list")
_HYBRID_KEYS = (
    "attention_chunk_size",
    "attn_layer_period",
    "full_attention_interval",
    "hybrid_override_pattern",
    "linear_attn_config",
    "mamba_d_state",
    "sliding_window_pattern",
)
_HYBRID_TYPES = ("deepseek_v4", "deepseek_v41", "gemma2", "gemma3_text", "mamba", "mamba2", "falcon_mamba")


def native_format(config: dict[str, Any], has_template: bool) -> NativeFormat | None:
    """The format of a model that engines render in code, or None for one that has a Jinja template."""
    model_type, architectures = config.get("model_type"), str(config.get("architectures"))
    if model_type == "deepseek_v41" or "DeepseekV41" in architectures:
        return None
    if model_type == "deepseek_v4" or "DeepseekV4" in architectures:
        return "deepseek_v4"
    if not has_template and (model_type == "deepseek_v32" or "DeepseekV32" in architectures):
        return "deepseek_v32"
    return None


def is_hybrid(config: dict[str, Any]) -> bool:
    """Whether some layers keep a window or a recurrent state in place of every token's keys and values."""
    text_config = config.get("text_config")
    if isinstance(text_config, dict) and is_hybrid(text_config):
        return True
    if config.get("model_type") in _HYBRID_TYPES or native_format(config, has_template=True):
        return True
    for key in _LAYER_LISTS:
        if isinstance(layers := config.get(key), list):
            return len(set(map(str, layers))) > 1
    return any(config.get(key) for key in _HYBRID_KEYS)


def has_official_efforts(folder: Path) -> bool:
    """SGLang tells DeepSeek-V4's official release from its preview by two constants in the checkpoint's encoder.

    The file is parsed, never run.
    """
    path = folder / ENCODER_FILE
    try:
        statements = ast.parse(path.read_bytes()).body if path.stat().st_size <= _MAX_ENCODER_BYTES else []
    except (OSError, SyntaxError, ValueError):
        return False
    constants: dict[str, Any] = {}
    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None:
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                with contextlib.suppress(TypeError, ValueError):
                    constants[ast.unparse(target)] = ast.literal_eval(statement.value)
    levels = constants.get("REASONING_EFFORT_PROMPTS")
    return (
        constants.get("DEFAULT_REASONING_EFFORT") == "low"
        and isinstance(levels, dict)
        and levels.keys() >= {"low", "high", "max"}
    )
