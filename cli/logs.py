"""Logging for short-lived commands. The long-running services use oslo.log instead."""

import logging

from shardsched.cli.views import messages


class _StderrHandler(logging.Handler):
    """Prints log records as warnings. Library warnings only concern service operators, so they are dropped."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("shardsched"):
            messages.warn(self.format(record))
        elif record.levelno >= logging.ERROR:
            messages.warn(record.getMessage())


def set_up_command_logging() -> None:
    logging.basicConfig(format="%(message)s", handlers=[_StderrHandler()])
