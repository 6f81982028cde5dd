"""Logging for commands that end by themselves. The services set up oslo.log instead."""

import logging

from shardsched.cli.views import messages


class _BriefHandler(logging.Handler):
    """Libraries' warnings are advice for whoever runs the services, so only their errors are shown."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("shardsched"):
            messages.warn(self.format(record))
        elif record.levelno >= logging.ERROR:
            messages.warn(record.getMessage())


def log_briefly() -> None:
    logging.basicConfig(format="%(message)s", handlers=[_BriefHandler()])
