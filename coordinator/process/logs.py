"""One log format for all our processes. Values passed as `extra={"fields": {...}}` become key=value or JSON keys."""

import json
import logging
import re
import select
import sys
import time

from coordinator.config.schema import Logging

_needs_quotes = re.compile(r"[^\w./:@\[\]+-]", re.ASCII).search
_control = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class _Formatter(logging.Formatter):
    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process = process
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        when = f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(record.created))}.{int(record.msecs):03d}Z"
        fields: dict[str, object] = getattr(record, "fields", {})
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            head = {"time": when, "level": record.levelname.lower(), "process": self._process}
            return json.dumps(head | {"message": record.getMessage()} | fields | ({"trace": trace} if trace else {}))
        # Escaping keeps text that came from a client or an engine on its own line.
        message = _control.sub(lambda found: ascii(found[0])[1:-1], record.getMessage())
        pairs = "".join([f" {key}={_quoted(value)}" for key, value in fields.items()])
        line = f"{when} {record.levelname} {self._process}: {message}{pairs}"
        return f"{line}\n{trace}" if trace else line


class _Handler(logging.Handler):
    """Writes to stderr. A record with `more_follow` set shares its system call with the next."""

    def __init__(self) -> None:
        super().__init__()
        self._stream = sys.stderr
        self._unwritten = ""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record) + "\n"
            if len(self._unwritten) + len(line) > select.PIPE_BUF:
                # All our processes share a pipe, where only so much is sure to be written in one piece.
                self.flush()
            self._unwritten += line
            if not getattr(record, "more_follow", False):
                self.flush()
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        lines, self._unwritten = self._unwritten, ""
        if lines:
            self._stream.write(lines)
            self._stream.flush()


def _quoted(value: object) -> object:
    return json.dumps(value) if isinstance(value, str) and _needs_quotes(value) else value


def configure_logging(process: str, settings: Logging) -> None:
    handler = _Handler()
    handler.setFormatter(_Formatter(process, settings.format == "json"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for package in ("coordinator", "engine_adapters"):
        logging.getLogger(package).setLevel(settings.level.upper())
