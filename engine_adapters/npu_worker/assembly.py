"""Builds an engine from its settings."""

from importlib.util import find_spec

from engine_adapters.chat.errors import RenderError
from engine_adapters.chat.renderer import ChatRenderer
from engine_adapters.extras import install_advice
from engine_adapters.npu_worker.backends.timed import TimedRunner
from engine_adapters.npu_worker.backends.turn_cache import TurnCachingRenderer
from engine_adapters.npu_worker.dispatcher import Dispatcher
from engine_adapters.npu_worker.ranks.paged_rank import PagedRank
from engine_adapters.npu_worker.ranks.process_rank import ProcessRank
from engine_adapters.npu_worker.ranks.rank import Rank
from engine_adapters.npu_worker.request import SetupError
from engine_adapters.npu_worker.settings import Settings


def load_renderer(settings: Settings) -> ChatRenderer:
    settings.check()
    if settings.backend == "torch" and find_spec("torch") is None:
        raise SetupError(f"the torch back end needs PyTorch; {install_advice('worker')}")
    renderer = TurnCachingRenderer if settings.backend == "timed" else ChatRenderer
    try:
        return renderer.load(settings.tokenizer or settings.model, chat_template=settings.chat_template)
    except RenderError as error:
        raise SetupError(str(error)) from error


def build_dispatcher(settings: Settings, renderer: ChatRenderer) -> Dispatcher:
    return Dispatcher(settings, renderer, [_build_rank(settings, rank, renderer) for rank in range(settings.dp_size)])


def build_computing_rank(settings: Settings, rank: int) -> Rank:
    if settings.backend == "mindie":
        from engine_adapters.npu_worker.mindie.rank import MindieRank

        return MindieRank(settings, rank)
    from engine_adapters.npu_worker.backends.torch.runner import TorchRunner

    return PagedRank(settings, rank, TorchRunner(settings, rank))


def _build_rank(settings: Settings, rank: int, renderer: ChatRenderer) -> Rank:
    if settings.backend == "timed":
        return PagedRank(settings, rank, TimedRunner(settings, renderer))
    return ProcessRank(settings, rank) if settings.dp_size > 1 else build_computing_rank(settings, rank)
