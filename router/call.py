"""One copy of a caller's call: its token, its deadline, and its patience."""

import time
from collections.abc import Callable
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from shardsched.model.errors import InvalidInput, Unreachable
from shardsched.rpc import protocol

T = TypeVar("T")

_PAUSE_SECONDS = 0.25
_Token = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_-]{1,64}\Z")]


class Tokens(msgspec.Struct, rename={"call": protocol.CALL_KEY, "abandoned": protocol.ABANDONED_KEY}):
    call: _Token | None = None
    abandoned: Annotated[tuple[_Token, ...], msgspec.Meta(max_length=protocol.MOST_ABANDONED)] = ()


def parse_tokens(context: object) -> Tokens:
    try:
        return msgspec.convert(context, Tokens)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidInput(f"the call's context is wrong: {error}") from None


class Call(NamedTuple):
    """`deadline` is on the monotonic clock. `resent` means that an earlier copy may have taken effect."""

    token: str | None
    deadline: float
    patient: bool
    resent: bool = False

    def retry(self, attempt: Callable[[], T]) -> T:
        """Try again for as long as the database is away and the caller can wait."""
        while True:
            try:
                return attempt()
            except Unreachable:
                if not self.patient or time.monotonic() + _PAUSE_SECONDS > self.deadline:
                    raise
                time.sleep(_PAUSE_SECONDS)
