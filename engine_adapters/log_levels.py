"""The log levels that the conductor's and the worker's flags take."""

LOG_LEVELS = ("debug", "info", "warning", "error")


def log_level(text: str) -> str:
    """Its spelling in LOG_LEVELS, if it is one of them."""
    return "warning" if text.lower() == "warn" else text.lower()
