"""Loads a dense decoder and routes its attention to the step that is being computed."""

from typing import Any, Protocol

import torch
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from engine_adapters.npu_worker.backends.torch.device import Device
from engine_adapters.npu_worker.backends.torch.linear import speed_up_linear_layers
from engine_adapters.npu_worker.request import SetupError
from engine_adapters.npu_worker.settings import Settings

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_ATTENTION = "npu_worker_paged"


class Attention(Protocol):
    """Computes one layer's attention for the current step, over the paged cache."""

    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """Writes the new K and V to the cache, then attends. All are [tokens, heads, head size]."""


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: None, **options: Any
) -> tuple[torch.Tensor, None]:
    by_token = [states[0].transpose(0, 1) for states in (query, key, value)]
    return options["paged_attention"](module.layer_idx, *by_token, options["scaling"])[None], None


AttentionInterface.register(_ATTENTION, _attend)


class Model:
    """A transformers model whose attention is supplied anew for each step."""

    def __init__(self, settings: Settings, device: Device) -> None:
        transformers_logging.disable_progress_bar()
        try:
            config = AutoConfig.from_pretrained(settings.model, trust_remote_code=False)
            self.max_model_len = _checked_length(config, settings)
            model, loading = AutoModelForCausalLM.from_pretrained(
                settings.model,
                dtype="float32" if settings.dtype == "auto" and device.kind == "cpu" else settings.dtype,
                attn_implementation=_ATTENTION,
                trust_remote_code=False,
                use_safetensors=True,
                output_loading_info=True,
            )
            self._model = model.to(device.place).eval().requires_grad_(False)
        except SetupError:
            raise
        except Exception as error:  # The hub, safetensors and the allocator each have errors of their own.
            cause = str(error).partition("\n")[0]
            raise SetupError(f"cannot load {settings.model}: {cause}") from error
        if missing := sorted(loading["missing_keys"]):
            raise SetupError(f"cannot load {settings.model}: it lacks {len(missing)} weight(s), such as {missing[0]}")
        self.dtype: torch.dtype = model.dtype
        self.layers: int = config.num_hidden_layers
        self.kv_heads: int = config.num_key_value_heads
        self.head_dim: int = model.model.layers[0].self_attn.head_dim
        self.vocab_size: int = config.vocab_size
        if device.kind == "cpu" and self.dtype == torch.float32:
            speed_up_linear_layers(model)

    def logits(
        self, tokens: torch.Tensor, positions: torch.Tensor, attention: Attention, rows: torch.Tensor
    ) -> torch.Tensor:
        """The whole batch goes through as one unpadded row. Only the tokens at `rows` get logits."""
        hidden = self._model.model(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, paged_attention=attention
        ).last_hidden_state[0]
        logits: torch.Tensor = self._model.lm_head(hidden[rows])
        return logits.float().contiguous()


def _checked_length(config: Any, settings: Settings) -> int:
    def refuse(why: str) -> SetupError:
        return SetupError(f"the torch back end cannot run {settings.model}: {why}")

    if config.model_type not in MODEL_TYPES:
        raise refuse(f"its type is {config.model_type!r}, and the supported ones are {', '.join(MODEL_TYPES)}")
    if getattr(config, "quantization_config", None):
        raise refuse("it is quantized")
    rope_type = (config.rope_parameters or {}).get("rope_type")
    if rope_type in ("dynamic", "longrope"):
        raise refuse(f"with {rope_type} RoPE a token's KV depends on the prompt's length, so it cannot be cached")
    longest: int = config.max_position_embeddings
    if rope_type == "yarn":
        rope = config.rope_parameters
        longest = max(longest, int(rope.get("original_max_position_embeddings", longest) * (rope.get("factor") or 1)))
    length = settings.max_model_len or longest
    if length > longest:
        raise refuse(f"--max-model-len is {length}, and it has {longest} positions")
    window = getattr(config, "sliding_window", None)
    if window and length > window and "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"]):
        raise refuse(f"it attends in a sliding window; pass --max-model-len {window} or less")
    return length
