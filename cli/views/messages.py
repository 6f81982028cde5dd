"""Errors and warnings on stderr, and the statuses that commands exit with."""

import sys
from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    REFUSED = 1
    BAD_INPUT = 2
    UNREACHABLE = 3
    # As a shell reports SIGINT and SIGPIPE.
    INTERRUPTED = 130
    PIPE_CLOSED = 141


_EXITS = {
    "invalid_request": Exit.BAD_INPUT,
    "unreachable": Exit.UNREACHABLE,
    "shard_unavailable": Exit.UNREACHABLE,
    "overloaded": Exit.UNREACHABLE,
    "deadline_exceeded": Exit.UNREACHABLE,
}


def exit_status_for(code: str) -> Exit:
    return _EXITS.get(code, Exit.REFUSED)


def combine_exit_statuses(statuses: set[Exit]) -> Exit:
    # The status for bad input promises that nothing changed.
    if Exit.BAD_INPUT in statuses and Exit.DONE in statuses:
        statuses = statuses - {Exit.BAD_INPUT} | {Exit.REFUSED}
    return max(statuses, default=Exit.DONE)


def escape_unprintable(text: str) -> str:
    """Spell out the characters that would steer a terminal or hide in it."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def error(message: object, cause: BaseException | None = None) -> None:
    """`cause` may carry notes on how far the work had come."""
    note("\n".join([f"error: {message}", *getattr(cause, "__notes__", ())]))


def warn(message: object) -> None:
    note(f"warning: {message}")


def note(message: str) -> None:
    print("\n".join(escape_unprintable(line) for line in message.split("\n")), file=sys.stderr, flush=True)
