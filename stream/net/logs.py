"""Structured logs: a fixed phrase and its fields, through the logger "voxloom"."""

import json
import logging
import sys
from datetime import UTC, datetime

_logger = logging.getLogger("voxloom")
_logger.addHandler(logging.NullHandler())


def log(what: str, level: str = "info", /, **fields: object) -> None:
    number = logging.getLevelNamesMapping()[level.upper()]
    _logger.log(number, "%s %s", what, fields, extra={"what": what, "fields": fields})


def to_standard_error(role: str, level: str) -> None:
    """Write this process's logs as lines of JSON."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json(role))
    _logger.addHandler(handler)
    _logger.setLevel(level.upper())


class _Json(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "pid": record.process,
            "event": getattr(record, "what", None) or record.getMessage(),
        }
        return json.dumps(line | getattr(record, "fields", {}), default=str)
