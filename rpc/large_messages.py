"""Carries the arguments and replies of calls that are too large for one message on the broker.

The sender compresses such a value, stores it in parts in the ledger (the scheduler's database), and sends only a
reference to the parts. Services use the ledger directly, and a client uses it through the routers. The call itself is
still one message, so any RPC server can handle it, and it takes effect completely or not at all.
"""

import base64
import json
import secrets
import sys
import zlib
from collections.abc import Callable
from typing import Annotated, Any, Final, Protocol

import msgspec
import oslo_messaging
from oslo_serialization import jsonutils

from shardsched.model import limits
from shardsched.model.decision import Failed
from shardsched.model.errors import InvalidInput, SchedulerError, error_with_code
from shardsched.rpc.protocol import PARTS_KEY
from shardsched.rpc.transport import describe_size_refusal

# oslo.messaging wraps a message's JSON in a JSON string, and the escaping can double its size. Even then, a message
# of this size stays below RabbitMQ 4's default limit of 16 MiB.
MAX_DIRECT_BYTES: Final = 4 * 2**20
PART_CHARACTERS: Final = 2**20
_MAX_PARTS: Final = 2 * limits.MESSAGE_BYTES // PART_CHARACTERS

Token = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
PartNumber = Annotated[int, msgspec.Meta(ge=0, le=_MAX_PARTS)]
PartText = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9+/=]*\Z", max_length=PART_CHARACTERS)]


class PartStore(Protocol):
    """Stores the parts of large values. A random `token` identifies the value, and `number` the part."""

    def put_part(self, token: str, number: int, text: str) -> None: ...

    def get_part(self, token: str, number: int) -> str: ...


class _StoredParts(msgspec.Struct, tag_field="status", tag="stored"):
    """The reference that is sent in place of a large value."""

    token: Token
    count: PartNumber


def call_with_parts(store: PartStore, send: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]) -> Any:
    """Return the reply of `send(arguments)`, however large the arguments and the reply are.

    `send` must set PARTS_KEY in the call's context, which tells the server that the caller understands stored parts.
    """
    return _load_if_stored(store, send(_store_if_large(store, arguments)))


class LargeMessageDispatcher:
    """Wraps a server's dispatcher, so that the endpoints need no code for large arguments and replies."""

    def __init__(self, dispatcher: Any, store: PartStore) -> None:
        self._dispatcher, self._store = dispatcher, store

    def dispatch(self, incoming: Any) -> Any:
        _report_too_large_reply(incoming)
        if not incoming.ctxt.get(PARTS_KEY):
            return self._dispatcher.dispatch(incoming)
        try:
            incoming.message["args"] = _load_if_stored(self._store, incoming.message.get("args", {}))
        except SchedulerError as error:
            return _as_message(Failed.of(error))
        reply = self._dispatcher.dispatch(incoming)
        try:
            return _store_if_large(self._store, reply)
        except SchedulerError as error:
            return _as_message(Failed(error.code, f"the call was carried out, but its reply was not sent: {error}"))


def _report_too_large_reply(incoming: Any) -> None:
    """Make the call send an error in place of a reply that the broker refuses as too large.

    Otherwise oslo.messaging would send nothing, and the caller would time out.
    """

    def reply(*arguments: Any, **options: Any) -> None:
        # Restore the library's method. This also ends a reference cycle, which would keep the call's arguments in
        # memory until the next garbage collection.
        del incoming.reply
        try:
            incoming.reply(*arguments, **options)
        except oslo_messaging.MessageDeliveryFailure as error:
            if (refusal := describe_size_refusal(error)) is None:
                raise
            # oslo.messaging takes a failure as `sys.exc_info()`, so the error must be raised first.
            try:
                raise SchedulerError(f"the call was carried out, but its reply was not sent: {refusal}") from None
            except SchedulerError:
                incoming.reply(failure=sys.exc_info())

    incoming.reply = reply


def _store_if_large(store: PartStore, value: Any) -> Any:
    text = jsonutils.dumps(value)
    if len(text) <= MAX_DIRECT_BYTES:
        return value
    if len(text) > limits.MESSAGE_BYTES:
        raise _too_large()
    packed, token = base64.b64encode(zlib.compress(text.encode(), 1)).decode(), secrets.token_hex(16)
    starts = range(0, len(packed), PART_CHARACTERS)
    for number, start in enumerate(starts):
        store.put_part(token, number, packed[start : start + PART_CHARACTERS])
    return _as_message(_StoredParts(token, len(starts)))


def _load_if_stored(store: PartStore, value: Any) -> Any:
    if not (isinstance(value, dict) and PARTS_KEY in value):
        return value
    try:
        parts: _StoredParts | Failed = msgspec.convert(value[PARTS_KEY], _StoredParts | Failed)
        if isinstance(parts, Failed):
            raise error_with_code(parts.error, parts.message)
        packed = "".join(store.get_part(parts.token, number) for number in range(parts.count))
        text = zlib.decompressobj().decompress(base64.b64decode(packed), limits.MESSAGE_BYTES + 1)
        if len(text) > limits.MESSAGE_BYTES:
            raise _too_large()
        return json.loads(text)
    except (ValueError, RecursionError, zlib.error) as error:
        raise InvalidInput(f"the parts of a large message cannot be read: {error}") from None


def _as_message(content: _StoredParts | Failed) -> dict[str, Any]:
    return {PARTS_KEY: msgspec.to_builtins(content)}


def _too_large() -> InvalidInput:
    return InvalidInput(f"the message is over the limit of {limits.MESSAGE_BYTES // 2**20} MB of JSON")
