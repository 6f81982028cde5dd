"""Prints errors and warnings to stderr, and defines the exit statuses."""

import sys
from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    REFUSED = 1
    BAD_INPUT = 2
    UNREACHABLE = 3
    # These match what a shell reports for SIGINT and SIGPIPE.
    INTERRUPTED = 130
    PIPE_CLOSED = 141


_STATUS_BY_ERROR_CODE = {
    "invalid_request": Exit.BAD_INPUT,
    "unreachable": Exit.UNREACHABLE,
    "shard_unavailable": Exit.UNREACHABLE,
    "overloaded": Exit.UNREACHABLE,
    "deadline_exceeded": Exit.UNREACHABLE,
}


def exit_status_for(code: str) -> Exit:
    return _STATUS_BY_ERROR_CODE.get(code, Exit.REFUSED)


def combine_exit_statuses(statuses: set[Exit]) -> Exit:
    """Return the worst of the requests' statuses.

    BAD_INPUT tells the user that nothing was changed, so it counts as REFUSED if another request succeeded.
    """
    if Exit.BAD_INPUT in statuses and Exit.DONE in statuses:
        statuses = statuses - {Exit.BAD_INPUT} | {Exit.REFUSED}
    return max(statuses, default=Exit.DONE)


def escape_unprintable(text: str) -> str:
    """Escape control characters and invisible characters, so that the text is safe to print on a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def error(message: object, cause: BaseException | None = None) -> None:
    """Print an error, followed by the exception notes of `cause`. The notes say how much of the work was done."""
    note("\n".join([f"error: {message}", *getattr(cause, "__notes__", ())]))


def warn(message: object) -> None:
    note(f"warning: {message}")


def note(message: str) -> None:
    print("\n".join(escape_unprintable(line) for line in message.split("\n")), file=sys.stderr, flush=True)
