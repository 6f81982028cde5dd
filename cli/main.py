"""The `shardsched` command."""

import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from shardsched.cli.parser.main import parse
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit

# At Python's 700, the imports or one large batch set off scores of collections, some of which walk every host.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the locale cannot encode is spelt out, not a crash.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.warnoptions:
        # Beside Nova, oslo imports eventlet only to see whether it is there, and that prints a page of deprecations.
        warnings.filterwarnings("ignore", module=r"(dns|oslo_utils)\.")
    try:
        status = _run(argv)
        sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        messages.error("interrupted", interrupt)
        return Exit.INTERRUPTED
    except BrokenPipeError as closed:
        _discard_output()
        if hasattr(closed, "__notes__"):
            messages.error("the output was closed", closed)
        return Exit.PIPE_CLOSED
    except OSError as failure:
        _discard_output()
        messages.error(failure, failure)
        return Exit.REFUSED
    return status


def _run(argv: Sequence[str] | None) -> int:
    try:
        args = parse(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    if args.run is None:
        args.parser.print_help(sys.stderr)
        return Exit.BAD_INPUT

    from shardsched.model.errors import SchedulerError

    module, _, function = args.run.partition(":")
    command = getattr(importlib.import_module(f"shardsched.cli.commands.{module}"), function)
    try:
        return int(command(args))
    except SchedulerError as failure:
        messages.error(failure, failure)
        return messages.exit_status_for(failure.code)


def _discard_output() -> None:
    """Python flushes stdout again as it exits, and would report the same failure."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
