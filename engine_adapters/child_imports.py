"""Where a child that is started with `python -m` looks for modules."""

from pathlib import Path


def import_environment() -> dict[str, str]:
    """To add to the child's. It would import from the working directory, which is right only if we came from there."""
    return {} if Path(__file__).parents[1] == Path.cwd() else {"PYTHONSAFEPATH": "1"}
