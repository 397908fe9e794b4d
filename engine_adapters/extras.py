"""What to tell someone who lacks one of the package's optional parts."""

import shlex
import sys
from importlib import metadata


def install_advice(extra: str) -> str:
    """Names the extra's own requirements: this package is on no index, where its name could be a stranger's."""
    try:
        declared = [line.partition(";") for line in metadata.requires("kv-coordinator") or ()]
    except metadata.PackageNotFoundError:
        declared = []
    needed = [requirement.strip() for requirement, _, marker in declared if f'extra == "{extra}"' in marker]
    command = shlex.join([sys.executable, "-m", "pip", "install", *(needed or [f".[{extra}]"])])
    return f"install the `{extra}` extra{'' if needed else ' from a clone'} with: {command}"
