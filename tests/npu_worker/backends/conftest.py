import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.npu_worker.device import DEVICE

TINY = {"vocab_size": 512, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 3}
TINY |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 512}
# With the usual small weights, a random model's output hardly depends on its context.
TINY |= {"initializer_range": 0.3}


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    def save(model_type, **config):
        folder = tmp_path_factory.mktemp(model_type)
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY | config))
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.normal_(parameter)
        model.save_pretrained(folder)
        return str(folder)

    return save


@pytest.fixture(scope="session")
def tiny_llama(tiny_model):
    return tiny_model("llama")


@pytest.fixture
def start_torch(start_engine, smol_tokenizer):
    defaults = {
        "backend": "torch",
        "tokenizer": str(smol_tokenizer),
        "device": DEVICE,
        "dtype": "float32",
        "threads": 1,
    }
    return lambda model, **settings: start_engine(model=model, **defaults | settings)
