"""The other names under which clients may ask for a model."""

import re
from collections.abc import Iterable
from fnmatch import translate

from coordinator.config.schema import ModelConfig

MAX_NAME_CHARS = 256


class Aliases:
    """Finds the model for a name: by an alias that is that very name, or else by the first pattern that matches."""

    def __init__(self, models: Iterable[ModelConfig]) -> None:
        pairs = [(alias, model.name) for model in models if model.name for alias in model.aliases]
        self._names = {alias: model for alias, model in reversed(pairs) if "*" not in alias}
        self._patterns = [(_pattern(alias), model) for alias, model in pairs if "*" in alias]

    def model_for(self, name: str) -> str | None:
        if name in self._names or len(name) > MAX_NAME_CHARS:
            return self._names.get(name)
        return next((model for pattern, model in self._patterns if pattern.match(name)), None)


def _pattern(alias: str) -> re.Pattern[str]:
    """Only `*` is special: Claude Code has names such as "claude-sonnet-4-5[1m]"."""
    return re.compile(translate(re.sub(r"[\[?]", r"[\g<0>]", alias)))
