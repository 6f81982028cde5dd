"""Entry point of the `shardsched` command: runs a subcommand and turns its errors into an exit status."""

import gc
import importlib
import io
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence

from shardsched.cli.parser.commands import parse
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit
from shardsched.model.errors import SchedulerError
from shardsched.model.text.names import padding_warnings

# With Python's default of 700, the imports or one large batch trigger dozens of garbage collections,
# and some of those traverse every host.
_GC_THRESHOLD = 50_000
# The arguments, from all commands, whose value is a name or a list of names.
_NAME_ARGUMENTS = ("drain", "flavor", "host", "id", "ids", "instance", "name", "names", "project", "shard", "zone")


def main(argv: Sequence[str] | None = None) -> int:
    return run(lambda: _run_subcommand(argv))


def run(command: Callable[[], int]) -> int:
    """Run a command, print its error if it raises one, and return its exit status."""
    gc.set_threshold(_GC_THRESHOLD)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape characters that the locale cannot encode, instead of crashing.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.warnoptions:
        # If Nova is installed, oslo imports eventlet to detect it, which prints many deprecation warnings.
        warnings.filterwarnings("ignore", module=r"(dns|oslo_utils)\.")
    try:
        status = _catch_scheduler_error(command)
        sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        messages.error("interrupted", cause=interrupt)
        return Exit.INTERRUPTED
    except BrokenPipeError as error:
        _discard_output()
        if hasattr(error, "__notes__"):  # The notes say how much of the work was done.
            messages.error("the output was closed", cause=error)
        return Exit.PIPE_CLOSED
    except OSError as error:
        _discard_output()
        messages.error(error, cause=error)
        return Exit.REFUSED
    return status


def _run_subcommand(argv: Sequence[str] | None) -> int:
    try:
        args = parse(argv)
    except SystemExit as parser_exit:
        return int(parser_exit.code or 0)
    if args.run is None:
        args.parser.print_help(sys.stderr)
        return Exit.BAD_INPUT
    _warn_of_padded_names(args)
    module, _, function = args.run.partition(":")
    return int(getattr(importlib.import_module(f"shardsched.cli.commands.{module}"), function)(args))


def _warn_of_padded_names(args: Namespace) -> None:
    """Warn if a name on the command line starts or ends with white space."""
    names = [item.partition("=")[0] for item in getattr(args, "spec", ())]
    for value in (getattr(args, argument, None) for argument in _NAME_ARGUMENTS):
        names += value if isinstance(value, list) else [value]
    for warning in padding_warnings(names):
        messages.warn(warning)


def _catch_scheduler_error(command: Callable[[], int]) -> int:
    try:
        return command()
    except SchedulerError as error:
        messages.error(error, cause=error)
        return messages.exit_status_for(error.code)


def _discard_output() -> None:
    """If stdout cannot be flushed, redirect it to /dev/null, so that Python does not report the error again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
