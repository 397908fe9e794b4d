import pytest

from coordinator.config.schema import ModelConfig
from coordinator.tokenizer.model import ModelTokenizer


@pytest.fixture(scope="session")
def smol(smol_tokenizer):
    return ModelTokenizer.load(ModelConfig(tokenizer=str(smol_tokenizer)))


@pytest.fixture(scope="session")
def dsv4(dsv4_tokenizer):
    return ModelTokenizer.load(ModelConfig(tokenizer=str(dsv4_tokenizer)))
