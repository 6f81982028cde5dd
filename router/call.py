"""The context of one RPC call to a router: its cancellation tokens, its deadline and its retry policy."""

from collections.abc import Callable
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from shardsched.concurrency.retry import Backoff, retry
from shardsched.model.errors import InvalidInput, Unreachable
from shardsched.rpc import protocol

T = TypeVar("T")

_RETRY_SECONDS = 0.25
_Token = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_-]{1,64}\Z")]


class CallTokens(msgspec.Struct, rename={"call": protocol.CALL_KEY, "abandoned": protocol.ABANDONED_KEY}):
    """The tokens in a call's RPC context.

    A client may send a call more than once, and each copy has its own token. `call` is the token of this copy.
    `abandoned` has the tokens of the earlier copies that got no answer, which the router cancels.
    """

    call: _Token | None = None
    abandoned: Annotated[tuple[_Token, ...], msgspec.Meta(max_length=protocol.MAX_ABANDONED_TOKENS)] = ()


def parse_tokens(context: object) -> CallTokens:
    try:
        return msgspec.convert(context, CallTokens)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidInput(f"the call's context is not valid: {error}") from None


class CallContext(NamedTuple):
    token: str | None  # The token of this copy of the call, if the client sent one.
    deadline: float  # On the monotonic clock.
    waits_for_database: bool
    resent: bool = False  # True if an earlier copy of the call may have taken effect.

    def retry(self, attempt: Callable[[], T]) -> T:
        """Call `attempt`. With `waits_for_database`, retry until the deadline while the database is unreachable."""
        deadline = self.deadline if self.waits_for_database else 0
        return retry(attempt, Unreachable, Backoff(_RETRY_SECONDS, deadline=deadline))
