"""The flags that fix each fault that the doctor or a log line names, by engine."""

from engine_adapters.engines import ENGINES

REMEDIES = {name: adapter.remedies for name, adapter in ENGINES.items()}
