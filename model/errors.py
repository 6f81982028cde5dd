"""Error codes, which never change meaning, and the exceptions that carry them."""

import difflib
import itertools
from collections.abc import Iterable
from enum import StrEnum

from shardsched.model import limits

# The keys and list indexes that lead to a value in the input, such as ("hosts", 3, "name").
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
        """Accept unknown codes, because a later version of the service may return new ones."""
        if not isinstance(value, str):
            return None
        code = str.__new__(cls, value)
        code._name_, code._value_ = value.upper(), value
        return code

    def __reduce_ex__(self, protocol: object) -> tuple[type["ErrorCode"], tuple[str]]:
        # Python 3.11 copies an enum member by name, and an unknown code has no registered name.
        return type(self), (self.value,)


class SchedulerError(Exception):
    """The base class of errors whose message can be shown to an operator."""

    code: ErrorCode = ErrorCode.INTERNAL_ERROR


class InvalidInput(SchedulerError):
    """Raised for invalid input or configuration. Nothing was changed.

    `path` leads from the top of the input to the invalid value, so that a file reader can report its line.
    """

    code = ErrorCode.INVALID_REQUEST

    def __init__(self, cause: str, path: Path = ()) -> None:
        super().__init__(cause, path)
        self.cause = cause
        self.path = path

    def __str__(self) -> str:
        location = "".join(f"[{step}]" if isinstance(step, int) else f".{_shorten(step)}" for step in self.path)
        return f"{location.removeprefix('.')}: {self.cause}" if location else self.cause

    def under_path(self, *outer: str | int) -> "InvalidInput":
        """Return the same error, with `outer` added to the front of its path."""
        return InvalidInput(self.cause, outer + self.path)


class Conflict(SchedulerError):
    """Raised when a change conflicts with the state in the ledger (the database). Nothing was changed."""

    code = ErrorCode.CONFLICT


class Unreachable(SchedulerError):
    """Raised when the broker, the database or the router does not answer."""

    code = ErrorCode.UNREACHABLE


class Overloaded(SchedulerError):
    """Raised when a shard already has the maximum amount of work in progress."""

    code = ErrorCode.OVERLOADED


class DeadlineExceeded(SchedulerError):
    """Raised when a worker stops its work on a request because the deadline has passed."""

    code = ErrorCode.DEADLINE_EXCEEDED


class Abandoned(SchedulerError):
    """Raised when the caller has cancelled this attempt at a call, so the attempt must change nothing."""

    code = ErrorCode.DEADLINE_EXCEEDED

    def __str__(self) -> str:
        return "the caller gave up on this attempt at the call, and cancelled it"


class PluginFailed(SchedulerError):
    """Raised when a plugin raises an exception or returns an invalid result."""

    code = ErrorCode.PLUGIN_FAILED

    def __init__(self, message: str) -> None:
        super().__init__(escape_surrogates(message))

    @classmethod
    def from_error(cls, plugin: str, error: Exception) -> "PluginFailed":
        return cls(f"the plugin {plugin} failed: {type(error).__name__}: {error}")


_ERRORS_BY_CODE = {kind.code: kind for kind in (InvalidInput, Conflict, Unreachable)}


def error_with_code(code: ErrorCode, message: str) -> SchedulerError:
    error = _ERRORS_BY_CODE.get(code, SchedulerError)(message)
    error.code = code
    return error


def raise_if_failed(answer: object) -> None:
    """If an RPC method's answer reports an error, raise the matching exception."""
    if isinstance(answer, dict) and answer.get("status") == "error":
        raise error_with_code(ErrorCode(answer["error"]), answer["message"])


def quoted(value: object) -> str:
    """Format a user's value for a message: truncated, and with control characters escaped."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def escape_surrogates(text: str) -> str:
    """Replace the characters that UTF-8 cannot encode with backslash escapes, so that the text can be sent and stored.

    A plugin's message has such characters if, for example, it includes a file name that is not valid UTF-8.
    """
    return text.encode(errors="backslashreplace").decode()


def suggestion(word: str, known_names: Iterable[str]) -> str:
    """Return a "did you mean" suffix with the known name closest to `word`, or an empty string."""
    by_casefolded = {name.casefold(): name for name in known_names}
    nearest = difflib.get_close_matches(word[:255].casefold(), by_casefolded, n=1)
    return f"; did you mean {quoted(by_casefolded[nearest[0]])}?" if nearest else ""


def unknown_host_error(host: str, known_hosts: Iterable[str], path: Path) -> InvalidInput:
    hint = suggestion(host, itertools.islice(known_hosts, limits.NAMES_SUGGESTED_FROM))
    return InvalidInput(f"no host is named {quoted(host)}{hint}", path)


def join_messages(messages: Iterable[str]) -> str:
    """Join several error messages into one, as in "First. Also, second"."""
    return " Also, ".join(each if each.endswith("?") else f"{each}." for each in messages).removesuffix(".")


def _shorten(key: str) -> str:
    return key if key.isprintable() and 0 < len(key) <= 80 else quoted(key)
