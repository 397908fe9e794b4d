import pytest

from coordinator.tokenizer.backend import use_one_thread
from coordinator.tokenizer.model import ModelTokenizer
from engine_adapters.chat.renderer import ChatRenderer


@pytest.fixture(scope="session")
def smol_renderer(smol_tokenizer):
    use_one_thread()
    return ChatRenderer.load(smol_tokenizer)


@pytest.fixture(scope="session")
def dsv4_renderer(dsv4_tokenizer):
    use_one_thread()
    return ChatRenderer.load(dsv4_tokenizer)


@pytest.fixture(scope="session")
def smol(smol_renderer):
    return ModelTokenizer(smol_renderer)


@pytest.fixture(scope="session")
def dsv4(dsv4_renderer):
    return ModelTokenizer(dsv4_renderer)
