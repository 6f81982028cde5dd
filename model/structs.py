"""The base class of the values that users write."""

import msgspec


class InputStruct(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """These values are immutable, and an unknown field is an error."""
