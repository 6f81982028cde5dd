"""The router's RPC endpoint on the message broker: the API of `Endpoint`, plus methods for very large messages."""

import logging
from collections.abc import Iterable

import msgspec
import oslo_messaging

from shardsched.model.errors import InvalidInput
from shardsched.model.text.names import padding_warnings
from shardsched.router.call import CallContext
from shardsched.router.endpoint import Endpoint, rpc_method
from shardsched.rpc import large_messages, protocol

LOG = logging.getLogger(__name__)


class BrokerEndpoint(Endpoint):
    """Adds the internal RPC methods that `Client` uses to send or receive a message that is too large for the broker.

    Such a message is split into parts. `token` identifies the message, and `number` identifies the part.
    """

    target = oslo_messaging.Target(namespace=protocol.NAMESPACE, version=protocol.VERSION)

    @rpc_method
    def put_part(self, call: CallContext, token: object, number: object, text: object) -> object:
        part = _parse_part(token=token, number=number, text=text)
        self._ledger.message_parts.put_part(part.token, part.number, part.text)
        return {"status": "ok"}

    @rpc_method
    def get_part(self, call: CallContext, token: object, number: object) -> object:
        part = _parse_part(token=token, number=number)
        return {"status": "ok", "text": self._ledger.message_parts.get_part(part.token, part.number)}

    def _log_padded_names(self, request_id: str, names: Iterable[str | None]) -> None:
        """Log a warning for each name that begins or ends with white space."""
        for warning in padding_warnings(names):
            LOG.warning("Request %r: %s", request_id, warning)


class _PartArguments(msgspec.Struct):
    token: large_messages.Token
    number: large_messages.PartNumber
    text: large_messages.PartText = ""


def _parse_part(**arguments: object) -> _PartArguments:
    try:
        return msgspec.convert(arguments, _PartArguments)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidInput(f"the part is not valid: {error}") from None
