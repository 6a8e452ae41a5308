"""Logging to standard error, as plain lines or as JSON."""

import json
import logging
import sys
import threading
from datetime import UTC, datetime
from typing import Any


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(entry)
        line = f"{time} {entry['level']}: {entry['message'].strip()}"
        lines = [line, *(f"  {text}" for text in entry.get("traceback", "").split("\n") if text)]
        return "\n".join(text if text.isprintable() else repr(text)[1:-1] for text in lines)


def _uncaught(kind: Any, error: Any, traceback: Any) -> None:
    logging.getLogger("tensorlib").error("an uncaught error", exc_info=(kind, error, traceback))


def _ignored(event: Any) -> None:
    if event.exc_type is not SystemExit:
        _uncaught(event.exc_type, event.exc_value, event.exc_traceback)


def configure(as_json: bool) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("tensorlib").setLevel(logging.INFO)
    # Python prints these by itself, in lines that a reader of JSON could not parse.
    logging.captureWarnings(True)
    sys.excepthook = _uncaught
    threading.excepthook = sys.unraisablehook = _ignored
