"""Error codes, which never change meaning, and the exceptions that carry them."""

import difflib
import itertools
from collections.abc import Iterable
from enum import StrEnum

from shardsched.model import limits

Path = tuple[str | int, ...]


class ErrorCode(StrEnum):
    NO_VALID_HOST = "no_valid_host"
    OVER_QUOTA = "over_quota"
    INVALID_REQUEST = "invalid_request"
    CONFLICT = "conflict"
    SHARD_UNAVAILABLE = "shard_unavailable"
    OVERLOADED = "overloaded"
    DEADLINE_EXCEEDED = "deadline_exceeded"
    PLUGIN_FAILED = "plugin_failed"
    UNREACHABLE = "unreachable"
    INTERNAL_ERROR = "internal_error"

    @classmethod
    def _missing_(cls, value: object) -> "ErrorCode | None":
        """A later version may answer with a code that this one does not know."""
        if not isinstance(value, str):
            return None
        code = str.__new__(cls, value)
        code._name_, code._value_ = value.upper(), value
        return code

    def __reduce_ex__(self, protocol: object) -> tuple[type["ErrorCode"], tuple[str]]:
        # Python 3.11 copies a member by its name, which such a code does not have.
        return type(self), (self.value,)


class SchedulerError(Exception):
    """A failure whose text is fit to show to an operator."""

    code: ErrorCode = ErrorCode.INTERNAL_ERROR


class InvalidInput(SchedulerError):
    """Bad input or configuration. Nothing was changed.

    `path` leads from the top of the input to the value at fault, so that a file reader can name its line.
    """

    code = ErrorCode.INVALID_REQUEST

    def __init__(self, cause: str, path: Path = ()) -> None:
        super().__init__(cause, path)
        self.cause = cause
        self.path = path

    def __str__(self) -> str:
        where = "".join(f"[{step}]" if isinstance(step, int) else f".{_shorten(step)}" for step in self.path)
        return f"{where.removeprefix('.')}: {self.cause}" if where else self.cause

    def within(self, *outer: str | int) -> "InvalidInput":
        """The same fault, as seen from further out in the input."""
        return InvalidInput(self.cause, outer + self.path)


class Conflict(SchedulerError):
    """The change contradicts what the ledger holds. Nothing was changed."""

    code = ErrorCode.CONFLICT


class Unreachable(SchedulerError):
    """The broker, the database or the router did not answer."""

    code = ErrorCode.UNREACHABLE


class Overloaded(SchedulerError):
    """A shard already has as much work in hand as it may."""

    code = ErrorCode.OVERLOADED


class Abandoned(SchedulerError):
    """This copy of a call must have no effect, because its caller has given up on it."""

    code = ErrorCode.DEADLINE_EXCEEDED

    def __str__(self) -> str:
        return "the caller gave up on this copy of the call, and cancelled it"


class PluginFailed(SchedulerError):
    """A filter, weigher or matcher raised or returned nonsense."""

    code = ErrorCode.PLUGIN_FAILED

    @classmethod
    def blaming(cls, plugin: str, error: Exception) -> "PluginFailed":
        return cls(f"the plugin {plugin} failed: {type(error).__name__}: {error}")


def quoted(value: object) -> str:
    """A user's value as a message may show it: short, and with control characters escaped."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message that offers the known name nearest to `word`, or nothing if none is near."""
    by_folded = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(word[:255].casefold(), by_folded, n=1)
    return f"; did you mean {quoted(by_folded[nearest[0]])}?" if nearest else ""


def unknown_host(host: str, known: Iterable[str], path: Path) -> InvalidInput:
    hint = suggestion(host, itertools.islice(known, limits.NAMES_SUGGESTED_FROM))
    return InvalidInput(f"no host is named {quoted(host)}{hint}", path)


def in_one_message(messages: Iterable[str]) -> str:
    return " Also, ".join(each if each.endswith("?") else f"{each}." for each in messages).removesuffix(".")


def _shorten(key: str) -> str:
    return key if key.isprintable() and 0 < len(key) <= 80 else quoted(key)
