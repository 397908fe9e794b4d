"""Lets SGLang start without `sgl_kernel` and `torchvision`, which need CUDA. Python runs this file from PYTHONPATH.

SGLang imports names from both at start, but on a CPU it computes with plain torch and uses none of them. So each name
is a placeholder, and calling one is an error.
"""

import importlib.util
import inspect
import os
import sys
import tempfile
import uuid
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

MISSING_PACKAGES = ("sgl_kernel", "torchvision")


class Placeholder(type):
    """A class, so that it may stand in an annotation or be inherited from."""

    def __getattr__(cls, name: str) -> "Placeholder":
        return _placeholder(cls.__name__, name)

    def __call__(cls, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(f"SGLang called {cls.__name__}, which is not installed")


def _placeholder(owner: str, name: str) -> Placeholder:
    if name.startswith("__"):
        raise AttributeError(name)
    return Placeholder(f"{owner}.{name}", (), {})


class PlaceholderImporter:
    """Imports any module of the missing packages as one whose every name is a placeholder."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name.split(".")[0] not in MISSING_PACKAGES:
            return None
        # Code that only asks whether a package is installed must hear that it is not, and take its other path.
        caller = inspect.currentframe().f_back.f_back
        if caller.f_code is importlib.util.find_spec.__code__:
            return None
        return ModuleSpec(name, self, is_package=True)

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        module.__getattr__ = lambda name: _placeholder(module.__name__, name)


sys.meta_path.append(PlaceholderImporter())

# torch's TCP rendezvous listens on every interface. Each rank here is one process, so a file of its own will do.
os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tempfile.gettempdir()}/sglang-{uuid.uuid4().hex}"
