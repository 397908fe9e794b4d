"""From a file and flags to a checked Config."""

import logging
from pathlib import Path

from coordinator.config.binding import Binder
from coordinator.config.checks import config_problems
from coordinator.config.document import Node
from coordinator.config.errors import ConfigError
from coordinator.config.schema import Config

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 16 << 20
MAX_FAULTS_SHOWN = 20


def read_file(file: str | Path) -> bytes:
    try:
        with Path(file).open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{file}: cannot read the file: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{file}: the file is over {MAX_FILE_BYTES >> 20} MiB; is it the right one?")
    return data


def checked_config(root: Node, folder: Path) -> Config:
    """Raises ConfigError. What is doubtful but workable is logged as a warning."""
    binder = Binder(folder)
    config = binder.bind(root)
    faults = binder.faults
    for problem in config_problems(config) if config else ():
        if problem.fatal:
            faults.append(problem.describe(binder.where(problem.path)))
        else:
            log.warning("%s", problem.describe(binder.where(problem.path)))
    if config is None or faults:
        more = [f"... and {len(faults) - MAX_FAULTS_SHOWN} more"] if len(faults) > MAX_FAULTS_SHOWN else []
        raise ConfigError("\n".join(faults[:MAX_FAULTS_SHOWN] + more))
    return config
