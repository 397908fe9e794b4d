"""Reads a config file as `--config` does, but with an environment of the test's own."""

import os
from pathlib import Path

from coordinator.config.document import read_document
from coordinator.config.load import checked_config, read_file


def load_config(file, environment=os.environ):
    return checked_config(read_document(read_file(file), str(file), environment), Path(file).absolute().parent)
