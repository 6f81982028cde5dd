"""The base class of the values that users write."""

import msgspec


class InputStruct(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A value that a user writes in a request or an inventory. It is immutable, and an unknown field is an error."""
